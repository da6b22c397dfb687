"""The package's locks. A fork waits for them, so that its child finds nothing half changed."""

import os
import threading

# Guards the switch, the formulas and every meter. It is one reentrant lock because the garbage
# collector may end any block at any point, so several could not be kept in order. Its holder must
# not wait for a GPU or import a module.
state_lock = threading.RLock()

# Held while a report or a plot is drawn, since rich and matplotlib import modules as they go. A
# child would wait for ever for a module that another thread of its parent was importing.
drawing_lock = threading.RLock()

# A fork takes them in the reverse order. In the child, the thread that forked still owns them.
for _lock in (state_lock, drawing_lock):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )
