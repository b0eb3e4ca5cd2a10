"""The attacks that tfaudit has. The registry finds every file here."""
