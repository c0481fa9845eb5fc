#!/bin/sh
# Prints the path of a Python 3.12: from PATH, from pyenv, or installed from conda-forge.
own="$PWD/.venv-python312"
for python in python3.12 "$(pyenv root 2>/dev/null)"/versions/3.12*/bin/python "$own/bin/python"; do
  "$python" -c 'import sys; print(sys.executable)' 2>/dev/null && exit
done
if command -v micromamba >/dev/null; then
  micromamba create --yes --quiet --prefix "$own" --channel conda-forge python=3.12 >&2 && echo "$own/bin/python" && exit
fi
echo "Python 3.12 was not found: install it, or pyenv or micromamba" >&2
exit 1
