"""Audits on a real two-node Ray cluster on loopback, kills a node midway, and audits locally."""

import pathlib
import sys
import threading
import time
from unittest import mock

import array_trainer
import ray
from ray import cluster_utils

import tfaudit

folder = pathlib.Path(sys.argv[1])
data = tfaudit.load_data("digits", classes=(3, 8))
build = tfaudit.model_builder("fnn", (8, 8, 1), 2)
ray.cloudpickle.register_pickle_by_value(array_trainer)


def audits(name, **where):
    config = tfaudit.DPConfig(noise_multiplier=1.0, batch_size=50)
    options = {
        "calibration_trials": 10,
        "poison_size": 2,
        "poison": tfaudit.ClipBKD(tune=False),
        **where,
    }
    tfaudit.audit(build, data.x, data.y, config, trials=300, output_dir=folder / name, **options)
    trainer = {
        "trainer": array_trainer.logistic_regression,
        "output_dir": folder / f"{name}-pool",
    }
    tfaudit.audit(None, data.x, data.y, config, trials=20, **trainer, **where)


def kill_midway(node):
    store = folder / "ray" / "trials.sqlite"
    while not store.exists() or store.stat().st_size < 50_000:
        time.sleep(0.01)
    cluster.remove_node(node, allow_graceful=False)
    if not (folder / "ray" / "result.json").exists():
        (folder / "killed").touch()


cluster = cluster_utils.Cluster()
node = {"num_cpus": 1, "node_ip_address": "127.0.0.1", "include_dashboard": False}
quick_failure = {"health_check_period_ms": 500, "health_check_failure_threshold": 3}
try:
    # Even with the dashboard and usage reports off, Ray's API server asks cloud metadata hosts.
    with mock.patch("ray._private.node.Node.start_api_server"):
        cluster.add_node(**node, _system_config=quick_failure)
    threading.Thread(target=kill_midway, args=(cluster.add_node(**node),), daemon=True).start()
    audits("ray", ray_address=cluster.address)
finally:
    cluster.shutdown()
audits("local")
