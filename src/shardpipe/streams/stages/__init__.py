"""The stages that ship with shardpipe."""
