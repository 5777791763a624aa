"""MPI programs for the test cluster, where MPICH talks over TCP."""

import subprocess

# MPICH 4.0's MPI_Finalize waits for an answer from each rank that it has sent to, and then stops
# answering. So a rank that is late can wait for ever, with or without scratch. None is late if each has
# sent to every other, and all have left their last MPI call. They meet for that in the shared home.
FINALIZE = r"""
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>
static int finalize_together(void) {
    int rank, size;
    char place[256];
    struct stat info;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    sprintf(place, "%s/.ranks.XXXXXX", getenv("HOME"));
    if (!rank) close(mkstemp(place));
    MPI_Bcast(place, sizeof place, MPI_CHAR, 0, MPI_COMM_WORLD);
    for (int step = 1; step < size; step++)
        MPI_Sendrecv(NULL, 0, MPI_CHAR, (rank + step) % size, 0,
                     NULL, 0, MPI_CHAR, MPI_ANY_SOURCE, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    FILE *arrivals = fopen(place, "a");
    fputc('.', arrivals);
    fclose(arrivals);
    while (!stat(place, &info) && info.st_size < size) usleep(1000);
    return MPI_Finalize();
}
"""


def build(program, source):
    """Compile C that ends with `finalize_together()` to the path `program`."""
    command = ["mpicc.mpich", "-x", "c", "-", "-x", "none", "-o", program]
    subprocess.run(command, input=FINALIZE + source, text=True, check=True)
