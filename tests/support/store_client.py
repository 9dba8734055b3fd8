"""A reader or a writer for the store's crash test: `store_client.py read|write PATH NAME`."""

import itertools
import os
import sys
import time

from kogtune.db.records import Key, Tuning
from kogtune.db.store import Store

role, path, name = sys.argv[1:]
store = Store(path)
for count in itertools.count():
    if role == "write":
        store.add_tuning(Tuning(Key("a", f"{name}-{count}", "m", "d", "1k", "b", "k"), {}, 1, 1.0, 1.0, None))
        os.write(1, f"{name}-{count}\n".encode())
    else:
        os.write(1, f"{len(store.current_tunings('m'))}\n".encode())
        time.sleep(0.1)  # leave some CPU time for the writers
