"""Every Python process that the tests start runs this file first, since conftest.py puts its folder on the path.

Importing torch and its compiler makes a few hundred thousand objects that never become garbage. Searching them again
and again, and once more at the exit, takes a third of the time of a short process.
"""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
