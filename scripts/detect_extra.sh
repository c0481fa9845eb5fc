#!/bin/sh
# Prints the pip extra for this machine's accelerator: cuda, cuda12, tpu or none.
gpu=$(nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null | head -n 1)
case "$gpu" in
  [0-9]*)
    # CUDA 13 needs driver 580 and compute capability 7.5.
    echo "$gpu" | awk -F', ' '{ print (int($1) >= 580 && $2 >= 7.5) ? "cuda" : "cuda12" }'
    exit ;;
esac
for card in /sys/bus/pci/devices/*; do
  case "$(cat "$card/vendor" "$card/device" 2>/dev/null | tr -d '\n')" in
    0x1ae00x0027 | 0x1ae00x005e | 0x1ae00x0062 | 0x1ae00x0063 | 0x1ae00x006f | 0x1ae00x0076) echo tpu; exit ;;
  esac
done
echo none
