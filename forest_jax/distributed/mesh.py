"""From the config's `mesh` section, or a caller's own mesh, to the mesh that the engine runs on."""

import contextlib
import ipaddress
from collections.abc import Sequence

import jax
from jax.experimental import mesh_utils
from jax.sharding import Mesh

from forest_jax.config.sections import MeshConfig
from forest_jax.distributed.devices import warn_of_unused_accelerator
from forest_jax.errors import InputError, first_line
from forest_jax.forest.tensor_parallel import DATA, TENSOR


def pick_mesh(settings: MeshConfig, given: Mesh | None = None) -> Mesh:
    """Return a mesh with the axes `data` and `tensor`, in that order. Without sizes, it is this host's first device."""
    if given is not None:
        return _adopt(given, settings)
    join_hosts(settings)
    if jax.default_backend() == "cpu":
        warn_of_unused_accelerator()
    alone = settings.data == settings.tensor == settings.hosts == 1
    return arrange(settings, jax.local_devices()[:1] if alone else jax.devices(), "JAX has")


def arrange(settings: MeshConfig, devices: Sequence[jax.Device], holder: str) -> Mesh:
    """Make a mesh of all these devices, with the `tensor` axis on the fastest links."""
    needed = settings.data * settings.tensor
    if needed != len(devices):
        noun = "device" if needed == 1 else "devices"
        raise InputError(
            f"mesh.data={settings.data} x mesh.tensor={settings.tensor} needs {needed} {noun},"
            f" but {holder} {len(devices)} ({devices[0].device_kind})"
        )
    grid = mesh_utils.create_device_mesh((settings.data, settings.tensor), devices, allow_split_physical_axes=True)
    return Mesh(grid, (DATA, TENSOR))


def _adopt(given: Mesh, settings: MeshConfig) -> Mesh:
    if not isinstance(given, Mesh):
        raise InputError(f"mesh must be a Mesh, as jax.make_mesh gives, not a {type(given).__name__}")
    names = given.axis_names
    sizes = {axis: given.shape.get(axis, 1) for axis in (DATA, TENSOR)}
    if other := [name for name in names if name not in sizes and given.shape[name] > 1]:
        raise InputError(f"the mesh has the axis {other[0]!r}, but the engine knows only {DATA!r} and {TENSOR!r}")
    found = sizes | {"hosts": len({device.process_index for device in given.devices.flat})}
    for key, size in found.items():
        if key in settings.model_fields_set and getattr(settings, key) != size:
            raise InputError(f"mesh.{key}={getattr(settings, key)}, but the mesh in memory has {size}")
    tensor_last = sorted(range(len(names)), key=lambda axis: names[axis] == TENSOR)
    return Mesh(given.devices.transpose(tensor_last).reshape(*sizes.values()), (DATA, TENSOR))


def join_hosts(settings: MeshConfig) -> None:
    """Wait until all hosts of the mesh have started, unless they have met before."""
    if settings.hosts == 1:
        return
    # A program holds the Python stacks that traced it, and those of a server's first host are not the others'. From
    # JAX 0.12 at the latest, programs that differ even in that never meet in their collectives.
    jax.config.update("jax_traceback_in_locations_limit", 0)
    if not jax.distributed.is_initialized():
        try:
            if settings.coordinator is None:  # JAX asks the cluster: a TPU pod, Slurm, Open MPI or Kubernetes
                jax.distributed.initialize()
            else:
                jax.distributed.initialize(
                    settings.coordinator,
                    settings.hosts,
                    settings.host,
                    cluster_detection_method="deactivate",
                    coordinator_bind_address=bind_address(settings.coordinator),
                )
        except (ValueError, RuntimeError) as error:
            advice = "" if settings.coordinator else "; outside a cluster, set mesh.coordinator and mesh.host"
            raise InputError(f"mesh.hosts={settings.hosts}: {first_line(error)}{advice}") from error
    if jax.process_count() != settings.hosts:
        raise InputError(f"mesh.hosts={settings.hosts}, but JAX has {jax.process_count()} processes")


def bind_address(coordinator: str) -> str | None:
    """JAX would listen on every interface. It still must for a name, which may resolve otherwise on its own host."""
    host = coordinator.rpartition(":")[0].strip("[]")
    with contextlib.suppress(ValueError):
        ipaddress.ip_address(host)
        return coordinator
    return coordinator if host == "localhost" else None
