"""Back ends: how attention, linear layers and the decoding step run on each kind of device.

Code that asks which device or processor it is on belongs in this package, and nowhere else.
"""
