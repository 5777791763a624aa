"""Real programs, each doing the same steps in the current directory, and carrying on from what it finds.

programs.py NAME work [FIRST LAST]    do the steps up to LAST; say "ready" after step FIRST
programs.py NAME show                 print what the program itself reads there
"""

import glob
import os
import subprocess
import sys
import time


def shell(script):
    return subprocess.run(["bash", "-ec", script], check=True, stdout=subprocess.PIPE, text=True).stdout


class Git:
    """Commits on branches that come and go, and packs, which deletes loose refs and objects."""

    def __init__(self):
        for role in "AUTHOR", "COMMITTER":
            who = {"NAME": "a", "EMAIL": "a@b.example", "DATE": "2020-01-01T00:00:00Z"}
            os.environ.update({f"GIT_{role}_{name}": value for name, value in who.items()})

    def done(self):
        # As after a power cut, a lock or half of a step may be left.
        shell("git init -qb main; find .git -name '*.lock' -delete; git clean -qfdx")
        return int(shell("git reset -q --hard; git rev-list --count main 2>/dev/null || echo 0"))

    def step(self, n):
        shell(f"""rm -rf dir-*; mkdir dir-{n}; seq {n}00 >dir-{n}/data; echo {n} >>log; chmod +x dir-{n}/data
            git add -A; git commit -qm {n}""")
        shell(f"git branch --list 'at-*' | xargs -r git branch -qD; git branch at-{n}")
        shell("git gc -q --prune=now" * (n % 2 == 0))

    def show(self):
        return shell(
            "git fsck --strict --no-dangling; git log --format='%H %s'; git branch; git status -suno"
        )


class DuckDB:
    """Its write-ahead log is there while it runs, and goes when it closes."""

    def done(self):
        import duckdb

        self.database = duckdb.connect("data.db")
        self.database.execute("create table if not exists points (step int, value int)")
        return self.database.execute("select coalesce(max(step), 0) from points").fetchone()[0]

    def step(self, n):
        self.database.execute(f"insert into points select {n}, range from range(5000)")
        if n % 3 == 2:
            self.database.execute("checkpoint")

    def close(self):
        self.database.close()

    def show(self):
        import duckdb

        query = "select step, count(*), sum(value) from points group by step order by step"
        return duckdb.connect("data.db", read_only=True).sql(query).fetchall()


class Zarr:
    """A chunk that goes back to the fill value is deleted, as are those that a resize cuts off."""

    def done(self):
        import zarr

        self.array = zarr.open_array(
            "a.zarr", mode="a", shape=(8, 100), chunks=(1, 50), dtype="i4", fill_value=0
        )
        return self.array.attrs.get("step", 0)

    def step(self, n):
        self.array.resize((14 - n, 100))
        self.array[n - 1] = 0
        self.array[n] = n
        self.array[-1] = -n
        self.array.attrs["step"] = n

    def show(self):
        import zarr

        array = zarr.open_array("a.zarr", mode="r")
        return array.attrs["step"], array[:].sum(axis=1).tolist()


class Parquet:
    """The data set is written anew at each step, under new names, in partitions that come and go."""

    def done(self):
        return int(shell("cat step 2>/dev/null || echo 0"))

    def step(self, n):
        import pyarrow
        import pyarrow.parquet

        shell("rm -rf table")
        table = pyarrow.table({"part": [(n + row) // 4 for row in range(10)], "value": [n] * 10})
        pyarrow.parquet.write_to_dataset(table, "table", ["part"], basename_template=f"{n}-{{i}}.parquet")
        shell(f"echo {n} >step.new; mv step.new step")

    def show(self):
        import pyarrow.parquet

        return sorted(tuple(row.values()) for row in pyarrow.parquet.read_table("table").to_pylist())


class HDF5:
    """One file stays open, grows, and is rewritten in place."""

    def done(self):
        import h5py

        self.file = h5py.File("data.h5", "a")
        self.rows = self.file.get("rows") or self.file.create_dataset(
            "rows", (0, 20000), "i4", maxshape=(None, 20000)
        )
        return len(self.rows)

    def step(self, n):
        self.rows.resize(n, axis=0)
        self.rows[n - 1] = n
        self.rows[0, :10] = -n
        self.file.attrs["step"] = n
        self.file.flush()

    def close(self):
        self.file.close()

    def show(self):
        import h5py

        with h5py.File("data.h5") as file:
            return int(file.attrs["step"]), file["rows"][:].sum(axis=1).tolist()


MAKEFILE = """
all.a: $(patsubst %.c,%.o,$(sort $(wildcard *.c)))
\trm -f $@; ar rcD $@ $^
%.o: %.c
\tcc -c $< -o $@.new; mv $@.new $@; echo $@ >>compiled
"""


class Make:
    """It goes by the order of mtimes: nothing may be built twice, or be left out of date."""

    def done(self):
        if not os.path.exists("Makefile"):
            shell(f"cat >Makefile <<'END'\n{MAKEFILE}\nEND")
        return int(shell("cat step 2>/dev/null || echo 0"))

    def step(self, n):
        shell(
            f"test -s {n}.c || echo 'int f{n}(void) {{ return {n}; }}' >{n}.c; rm -f ./{n - 3}.[co]; make -s"
        )
        shell(f"echo {n} >step.new; mv step.new step")

    def show(self):
        return shell("make -q && echo up to date; ar t all.a; md5sum all.a; cat compiled")


class TensorBoard:
    """Each run appends to an event file of its own, which it keeps open."""

    def done(self):
        from tensorboard.summary import Writer

        time.sleep(1)  # Event files are read in the order of their names, which tell only the second.
        self.writer = Writer("logs")
        return len(self.show())

    def step(self, n):
        self.writer.add_scalar("loss", 1 / n, n)
        self.writer.flush()

    def close(self):
        self.writer.close()

    def show(self, events=None):
        events = (events or self._events()).Reload()
        return [event.step for event in events.Tensors("loss")] if events.Tags()["tensors"] else []

    def follow(self):
        """What a TensorBoard that was started during the job shows at its end."""
        while not glob.glob("logs/*"):
            time.sleep(0.05)
        events = self._events()
        while not os.path.exists("../ended"):
            self.show(events)
            time.sleep(0.1)
        return self.show(events)

    def _events(self):
        from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

        return EventAccumulator("logs")


def work(program, ready_at=0, last=6):
    """PAUSE is the time between steps. With HOLD, it does nothing more once it is ready."""
    done = program.done()
    print(f"carrying on after step {done}", flush=True)
    for n in range(done + 1, last + 1):
        program.step(n)
        if n == ready_at:
            print("ready", flush=True)
            time.sleep(float(os.environ.get("HOLD", "0")))
        time.sleep(float(os.environ.get("PAUSE", "0")))
    getattr(program, "close", lambda: None)()


if __name__ == "__main__":
    name, action, *numbers = sys.argv[1:]
    if action == "work":
        work(globals()[name](), *map(int, numbers))
    else:
        print(getattr(globals()[name](), action)())
