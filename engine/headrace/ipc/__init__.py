"""Starts Headrace's own processes and connects them. It imports no torch.

`ChildProcess` is a process that cannot outlive its parent, and `Launch` tells a process which rank it is. `Channel` is
the ZeroMQ socket over which processes send the MessagePack messages of `codec`, encrypted with the secrets of `auth`.
"""
