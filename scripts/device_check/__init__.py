"""The stages that `check_device.py` runs."""
