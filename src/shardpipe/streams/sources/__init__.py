"""The sources that ship with shardpipe."""
