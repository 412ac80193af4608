"""Pictures of the records and logs of `qknorm.monitor`."""
