version: 1
registry: ghcr.io/example/ci
build: pip wheel --no-deps --no-build-isolation -w dist .
setup: pip install --no-deps --force-reinstall dist/*.whl
setup-timeout: 20m
suites:
  rope: {}
  rope-full: {built-in: rope, tier: full, min-bandwidth: 0.8, schedule: periodic}
  compile: {shards: 2, fatal: all}
  distributed: {gpus: 2}
  unit:
    paths: [.]
    shards: 2
    timeout: 5m
    retries: 1
    fail-on-flaky: true
    allow-all-skipped: true
    preload: true
    workers: 2
    args: [-m, not slow]
    env: {OMP_NUM_THREADS: 4}
  native: {command: ctest --test-dir dist/tests, junit: dist/*.xml, budget: 20m}
targets:
  cuda:
    image: train
    runs-on: [self-hosted, l4]
    suites:
      unit: {timeout: 10m}
      native: {}
      distributed: {runs-on: [self-hosted, l4x4], pod-gpus: 4, schedule: periodic}
  mi300: {image: rocm-7.2, runner: arc, runs-on: [mi300-x2], pod-gpus: 2, budget: 2h}
  therock: {image: therock-nightly, runs-on: [self-hosted, gfx950], schedule: nightly, blocking: false, suites: [rope]}
schedules: {periodic: "17 0,8,16 * * 1-5", nightly: "43 3 * * *"}
quarantine: [{test: tests/test_model.py, reason: hangs, targets: [mi300], until: 2027-03-31}]
preflight:
  deadline: 2m
  strict: true
  skip: [toolchain]
  limits: {min-bus-gbps: 150}
  severity: {health.memory-in-use: fail}
  checks: {dataset: test -r /data/train.bin}
images:
  train: {from: cuda-13.0, torch: 2.14.1, packages: [einops], apt: [libjpeg-dev]}
docker: {mounts: ["/data/corpus:/data:ro"], secrets: [HF_TOKEN], shm-size: 16g, memory: 64g, network: host}
workflows:
  install: git+https://github.com/example/podgate@main
  branches: [main, release]
  cpu-runs-on: [self-hosted, small]
  build-runs-on: [self-hosted, builder]
  submodules: true
  reruns: 1
  forks: false
  drain: {command: 'kubectl cordon "$PODGATE_NODE"', runs-on: [self-hosted, admin], most: 3, secrets: [KUBE_TOKEN]}
kubernetes:
  repository: https://example.org/team/ops.git
  nodes: {gfx950: {example.org/gpu: mi355x}}
  queue-timeout: 2h
  keep-days: 30
