# build.py sets the variables.
name: slurm-scratch-s3
version: ${VERSION}
version_schema: none
release: "1"
arch: ${ARCH}
section: admin
priority: optional
maintainer: The slurm-scratch developers
license: MIT
description: |-
  S3 sources for slurm-scratch
  The libraries with which jobs stage data from s3:// addresses.
umask: 0o022

contents:
  - {dst: /opt/slurm-scratch/wheels-s3, type: dir}
  - {dst: /opt/slurm-scratch/wheels-s3/, src: "${WHEELS}/*", expand: true}

scripts:
  postinstall: after-s3-change
  postremove: after-s3-change

overrides:
  deb:
    depends: ["slurm-scratch (= ${VERSION}-1)"]
  rpm:
    depends: ["slurm-scratch = ${VERSION}-1", /bin/sh]

deb:
  compression: none
rpm:
  compression: gzip:1
  buildhost: localhost
