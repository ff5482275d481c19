"""What runs inside a sandbox, where there is only the standard library.

Each sandbox starts a new Python, so these modules import as little as they can.
"""
