# build.py sets the variables.
name: slurm-scratch
version: ${VERSION}
version_schema: none
release: "1"
arch: ${ARCH}
section: admin
priority: optional
maintainer: The slurm-scratch developers
license: MIT
description: |-
  Private, self-cleaning NVMe scratch for Slurm jobs
  Gives each job a directory on its nodes' local disks, and stages data to and
  from it. Installing touches no disk and does not edit slurm.conf.
umask: 0o022

contents:
  - {dst: /opt/slurm-scratch, type: dir}
  - {dst: /opt/slurm-scratch/bin, type: dir}
  - {dst: /opt/slurm-scratch/libexec, type: dir}
  - {dst: /opt/slurm-scratch/wheels, type: dir}
  - {dst: /opt/slurm-scratch/wheels/, src: "${WHEELS}/*", expand: true}
  - {dst: /opt/slurm-scratch/libexec/environment.py, src: environment.py, file_info: {mode: 0644}}
  - {dst: /opt/slurm-scratch/bin/scratch, src: scratch, file_info: {mode: 0755}}
  - {dst: /usr/share/doc/slurm-scratch/alerts.yaml, src: alerts.yaml, file_info: {mode: 0644}}
  # Debian's /usr/bin/scratch is another program. after-install links that name in /usr/local/bin.
  - {dst: /usr/bin/slurm-scratch, src: /opt/slurm-scratch/bin/scratch, type: symlink}
  - {dst: /usr/share/doc/slurm-scratch, type: dir}
  - {dst: /usr/share/doc/slurm-scratch/copyright, src: ../LICENSE, file_info: {mode: 0644}}

scripts:
  postinstall: after-install
  preremove: before-remove

# mdadm is only suggested, since installing it scans the disks.
suggests: [mdadm, xfsprogs, fio, slurm-scratch-s3]
overrides:
  deb:
    depends: [python3 (>= 3.10), python3 (<< 3.15), libudev1]
  rpm:
    depends: [(python3.12 or python3.11), systemd-libs, coreutils, /bin/sh]

# Wheels are compressed already.
deb:
  compression: none
  triggers:
    interest_noawait: [/usr/bin/python3]
rpm:
  compression: gzip:1
  buildhost: localhost
