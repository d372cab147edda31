"""What runs on a device and belongs to no one network or objective."""
