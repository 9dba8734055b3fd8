"""Runs a Ray cluster of three nodes, and prints its address. `ray start` won't join nodes over loopback.

The second node has the variable HANG_IN_TRIAL, and is killed at the first line of input. The third has OTHER_KERNEL.
"""

import os
import sys
from unittest.mock import patch

from ray.cluster_utils import Cluster

if __name__ == "__main__":
    cluster = Cluster()
    cluster.add_node(num_cpus=2, include_dashboard=False)
    with patch.dict(os.environ, HANG_IN_TRIAL=sys.argv[1]):
        doomed = cluster.add_node(num_cpus=2)
    with patch.dict(os.environ, OTHER_KERNEL="1"):
        cluster.add_node(num_cpus=2)
    print(cluster.address, flush=True)
    sys.stdin.readline()
    cluster.remove_node(doomed, allow_graceful=False)
    sys.stdin.read()
