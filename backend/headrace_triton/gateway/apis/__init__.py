"""The handlers of the gateway's routes. Each module declares the bodies of one API, and writes its answers."""
