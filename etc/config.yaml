# slurm-scratch settings. Every line shows its default; remove the '#' before a key to change it.
# Sizes are written as 100G or 100 GiB, and times as 10m or 1-00:00:00.
# Files in config.d/*.yaml override this one. See slurm-scratch.yaml(5), and run `scratch check` after an edit.

# Where the array is mounted. The path must be the same on every node, but nodes must not share the directory.
#root: /local

jobs:
  # What LOCAL_SCRATCH names: the job's directory (job), or the one above it (user).
  #local_scratch: job
  # Point TMPDIR into the job's directory, unless it is a directory of the user's own outside root and /tmp.
  #tmpdir: true
  # The site's own TaskProlog, which runs after ours.
  #task_prolog:

disks:
  # RAID level: 0, 1 or 10. A single disk gets no array.
  #level: 0
  # xfs or ext4.
  #filesystem: xfs
  # The kinds of disk to use, best first: nvme, sata-ssd, sata-hdd. A node uses the first that it has.
  #kinds: [nvme]
  # Stripe the largest group of like disks (alike), or every eligible disk (all).
  #use: alike
  # Use only these disks, by model or stable id; * is a wildcard.
  #include: []
  # Never use these disks, by model or stable id; * is a wildcard.
  #exclude: []
  # Blank partitions to add to the array, by stable id.
  #partitions: []
  # Fail with fewer disks than this. With 0, a node without any is fine.
  #expect: 0
  # How long to wait at boot for disks that appear late.
  #wait: 30s
  # A directory that backs the root on a node with no eligible disk.
  #fallback:
  # Make /scratch/local a link to the scratch directory.
  #legacy_link: false

staging:
  # Let a job's nodes pass data to one another over TCP. Without it, stage-in uses sbcast.
  #relay: true
  # What stage-in does with no --via: auto, relay, direct or sbcast.
  #via: auto
  # The interfaces or subnets that the relay may use, as [ib0, 10.2.0.0/16]. Any if empty.
  #network: []
  # The ports that the relay listens on, as 50000-50100. Any free port if empty.
  #ports:
  # The most nodes of one job that read shared storage at once.
  #readers: 16
  # Give up on a copy when nothing has moved for this long. There is a warning after two minutes.
  #stall_timeout: 30m

rescue:
  # Copy out the results that `scratch run` could not save before its job ended.
  #enabled: true
  # How long to keep results that cannot be copied.
  #keep: 3d
  # How long a node that Slurm may power off is kept on for a rescue.
  #hold: 1h
  # The most space that such results may hold: a size, or a share of the disk. Below it, they go
  # early only for space that a job reserved.
  #max_size: 100%
  # The most rescues that run at once. One user gets at most half of them.
  #parallel: 4
  # The pause before a failed rescue is tried again.
  #retry: 5m
  # Time and memory limits for one try.
  #timeout: 2h
  #memory: 1G

quota:
  # Hold each job to the size that it asked for with --gres.
  #enabled: false
  # The name of that GRES, and the size of one count of it.
  #gres: scratch
  #unit: 1G
  # The limit for a job that asks for nothing. 0 is no limit.
  #default: 10G
  # The most that any job gets. 0 is no maximum.
  #max: 0
  # The limit when the controller does not say what the job asked for. 0 is the same as max.
  #fallback: 0
  # A job may make one file for each this many bytes of its limit.
  #bytes_per_inode: 16K
  # How long the prolog waits for the controller.
  #timeout: 5s

cache:
  # The most space that all users' cached data may hold: a size, or a share of the disk.
  #max_size: 50%
  # Evict data that no job has used for this long.
  #max_age: 14d

health:
  # Less free space than this is a fault, and makes the sweep evict cached data.
  #min_free: 5%
  # An NVMe disk that has used this percentage of its rated life is a fault.
  #max_wear: 95
  # Trash or a rescue that has waited this long is a fault.
  #stuck_after: 6h
  # The site's own HealthCheckProgram, which runs after ours.
  #program:
  # Where `scratch check` writes Prometheus metrics, as a path that ends in .prom.
  #textfile:

fleet:
  # A directory on shared storage where each node reports, for --fleet. No user may write to it.
  #directory:

# Settings for some hosts only, by `hostname`. `scratch check --config FILE --host NAME` shows what applies.
hosts:
  # gpu[01-16]:
  #   disks:
  #     expect: 8
