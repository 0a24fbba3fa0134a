"""From a checkpoint and settings to a plan: the resolved config, each rank's shard, and what they need of a machine."""
