import pytest

from tests.rigs.cluster import Cluster

# Under the rig's proctrack/linuxproc, a COMMAND whose caller was killed would outlive its job.
SETUP = "sed -i 's|proctrack/linuxproc|proctrack/pgid|' /etc/slurm/slurm.conf"


@pytest.fixture(scope="session")
def cluster():
    with Cluster(2, setup=SETUP) as cluster:
        yield cluster
