"""Every setting, once: flags, TOML keys and Python keywords are all made from these. Internal.

Nothing here imports torch, so a wrong setting is refused at once.
"""
