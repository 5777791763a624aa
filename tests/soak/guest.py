"""A cluster of one node in a virtual machine, whose kernel enforces quotas. The machine's own may not."""

import itertools
import shlex
import threading

from tests.rigs import vm
from tests.rigs.cluster import USERS, Cluster

_PATH = f"{vm.VENV}/bin:/usr/sbin:/usr/bin"


class GuestCluster(Cluster):
    """Homes are on the guest's share, so that they can be read from outside. Sizes count in MiB."""

    def __init__(self, config, conf):
        self.nodes, self._config, self._conf = ["node1"], config, conf
        self._guest, self._scripts, self._turn = vm.Guest(vm.Disk("A")), itertools.count(), threading.Lock()

    def __enter__(self):
        guest = self._guest.__enter__()
        try:
            self.dir = guest.share
            guest.run("mkdir /share/home /share/node1; mount --bind /share/home /home; scratch install")
            guest.configure(self._config)
            guest.run("scratch provision")
            guest.start_slurm(f"GresTypes=scratch\n{self._conf}", "Gres=scratch:300", USERS)
        except BaseException:
            guest.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._guest.__exit__()

    def _call(self, action, whom, *command, check=True, timeout=280):
        words = ["env", f"PATH={_PATH}", *command]
        if action == "as":
            become = ["setpriv", f"--reuid={whom}", f"--regid={whom}", "--init-groups", "--reset-env"]
            words = ["env", "-C", f"/home/{whom}", *become, *words]
        with self._turn:
            return self._guest.run(shlex.join(words), check=check, timeout=timeout)

    def from_outside(self, path):
        return self.dir / path.lstrip("/")
