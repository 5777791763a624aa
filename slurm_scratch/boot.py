"""Tells one boot of a node from the next."""


def boot_id() -> str:
    """Raises OSError if the id cannot be read: an unknown boot must not pass for a new one."""
    # A read of /proc/sys that asks for megabytes fails with ENOMEM.
    with open("/proc/sys/kernel/random/boot_id", "rb", buffering=0) as file:
        return file.read(64).decode().strip()
