#!/usr/bin/env bash
# Runs the GPU tests and the benchmarks on a real GPU. All data are simulated, so it needs only this repository.
#
#     pip install -e ".[test]" && scripts/check_gpu.sh [FOLDER]
#
# Each part has a time limit, and together they stay under ten minutes. FOLDER gets the output of each.
set -euo pipefail
logs=$(realpath "${1:-gpu_results}")
cd "$(dirname "$0")/.."
python -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'PyTorch finds no GPU.')"
mkdir -p "$logs"
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}"

failed=()
part() {
    local name=$1 seconds=$2
    shift 2
    echo "== $name"
    timeout "$seconds" "$@" 2>&1 | tee "$logs/$name.txt" || failed+=("$name")
}
benchmark() {
    part "$1" "$2" python "scripts/benchmark_$1.py" --device cuda "${@:3}"
}

part tests 170 python -m pytest -q -n 4 --dist load tests/bundles/test_cuda.py tests/api -k gpu
benchmark predict 90 --rounds 6
benchmark metrics 30 --cases 10
benchmark training 50
benchmark files 70 "$work" --cases 10 --rounds 1
benchmark memory 70 "$work" --size 256 256 150 --methods last_layer plain
benchmark scaling 110 "$work" --cases 20

if [ ${#failed[@]} -gt 0 ]; then
    echo "Failed or ran out of time: ${failed[*]}" >&2
    exit 1
fi
