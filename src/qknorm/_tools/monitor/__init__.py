"""What the commands `monitor` and `plot` do with the records of `qknorm.monitor`."""
