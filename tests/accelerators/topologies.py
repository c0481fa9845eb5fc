"""Devices that programs can be compiled for, but not run on."""

from jax.experimental import topologies

# Name, compute capability, multiprocessors and shared memory of one block.
GPUS = {
    "a100": ("NVIDIA A100-SXM4-80GB", (8, 0), 108, 166912),
    "l4": ("NVIDIA L4", (8, 9), 58, 101376),
    "h100": ("NVIDIA H100 80GB HBM3", (9, 0), 132, 232448),
}


def compile_only_device(name):
    if name not in GPUS:
        return topologies.get_topology_desc(f"{name}:2x2", "tpu").devices[0]
    model, (major, minor), multiprocessors, shared_memory = GPUS[name]
    extension = "feature_extension: ACCELERATED_FEATURES" if major >= 9 else ""
    limits = {
        "core_count": multiprocessors,
        "fpus_per_core": 128,
        "clock_rate_ghz": 1.4,
        "device_memory_size": 80 << 30,
        "memory_bandwidth": 2 * 10**12,
        "l2_cache_size": 40 << 20,
        "shared_memory_per_block": 48 << 10,
        "shared_memory_per_block_optin": shared_memory,
        "shared_memory_per_core": shared_memory + 1024,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": 2048,
        "registers_per_block_limit": 1 << 16,
        "registers_per_core_limit": 1 << 16,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 65535,
        "block_dim_limit_z": 65535,
    }
    info = " ".join(f"{key}: {value}" for key, value in limits.items())
    config = (
        f'platform_name: "CUDA" device_description_str: "{model}" dnn_version_info {{ major: 9 minor: 10 }} '
        f'gpu_device_info {{ name: "{model}" '
        f"cuda_compute_capability {{ major: {major} minor: {minor} {extension} }} {info} }}"
    )
    return topologies.get_topology_desc("", "cuda", target_config=config, topology="1x1x1").devices[0]
