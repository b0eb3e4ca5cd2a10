import pathlib
import re

import setuptools

HERE = pathlib.Path(__file__).parent


def read(name):
    return (HERE / name).read_text(encoding="utf-8")


setuptools.setup(
    name="tfaudit",
    version=re.search(r'__version__ = "(.+)"', read("tfaudit/__init__.py"))[1],
    description="DP-SGD for Keras, and audits that prove how private it really is.",
    long_description=read("README.md"),
    long_description_content_type="text/markdown",
    python_requires=">=3.11",
    packages=setuptools.find_packages(include=["tfaudit", "tfaudit.*"]),
    package_data={"tfaudit": ["py.typed", "report/*.jinja"]},
    install_requires=[line.split("#")[0] for line in read("requirements.txt").splitlines()],
    extras_require={
        "gpu": ["tensorflow[and-cuda]"],
        "ray": ["ray>=2.40"],
        "test": ["pandas", "pytest>=8", "pytest-xdist"],
        "lint": ["mypy", "ruff"],
    },
)
