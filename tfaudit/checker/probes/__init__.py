"""One experiment on a trainer for each thing that DP-SGD must get right."""
