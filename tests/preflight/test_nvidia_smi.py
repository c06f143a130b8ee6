"""Real GPUs' reports pass, and the fallback to nvidia-smi finds what NVML would."""

import re
from xml.etree import ElementTree

import pytest

from podgate.preflight.checks import health, topology
from podgate.preflight.expected import Limit
from podgate.preflight.gpus import nvidia_smi
from tests.preflight.drivers import MIB
from tests.preflight.support import found
from tests.support import public_data

REPORT = """\
Attached GPUs                             : 1
GPU 00000000:3B:00.0
    Product Name                          : NVIDIA H100
    GPU UUID                              : GPU-0abc
    GPU Recovery Action                   : None
    Clocks Event Reasons
        Idle                              : Active
        HW Slowdown                       : Not Active
            HW Thermal Slowdown           : Not Active
            HW Power Brake Slowdown       : Not Active
    FB Memory Usage
        Total                             : 80000 MiB
        Used                              : 1 MiB
    Compute Mode                          : Default
    ECC Errors
        Volatile
            DRAM Correctable              : 353
            DRAM Uncorrectable            : 0
        Aggregate
            DRAM Uncorrectable            : 2
            SRAM Threshold Exceeded       : No
        Channel Repair Pending            : No
        TPC Repair Pending                : No
        Unrepairable Memory               : No
    Retired Pages
        Double Bit ECC                    : N/A
    Remapped Rows
        Pending                           : No
        Remapping Failure Occurred        : No
    Fabric
        State                             : Completed
        Status                            : Success
    Processes
        Name                              : tenant-job
"""
SINGLE = [
    "geforce-rtx-4080-super-595.71.05",
    "h100-80gb-hbm3-590.48.01",
    "h100-mig-590.48.01",
    "h200-590.48.01",
    "l40s-595.80",
]


def capture(path):
    return public_data(f"hardware/{path}").read_text()


def with_value(report, name, value):
    changed, count = re.subn(rf"(?m)^( +{name} +: ).*", rf"\g<1>{value}", report, count=1)
    assert count
    return changed


def test_a_healthy_report_passes_and_its_processes_are_not_recorded(smi):
    smi.prints("-q", REPORT)
    smi.prints("--query-gpu=uuid,compute_cap", "GPU-0abc, 9.0\n")
    assert smi.run(topology).summary == "1 x NVIDIA H100 (sm_90)"
    assert smi.run(health).summary == "nvidia-smi shows no fault on 1 GPU"
    assert "tenant-job" not in smi.recorded


@pytest.mark.parametrize(
    ("name", "value", "code", "status"),
    [
        ("DRAM Uncorrectable", "1", "ecc", "fail"),
        ("DRAM Uncorrectable", "Unknown Error", "unread", "fail"),
        ("Pending", "Yes", "repair-pending", "fail"),
        ("Pending", "Y#s", "unread", "warn"),
        ("Remapping Failure Occurred", "Yes", "repair-failed", "fail"),
        ("SRAM Threshold Exceeded", "Yes", "repair-failed", "fail"),
        ("Unrepairable Memory", "Yes", "repair-failed", "fail"),
        ("Channel Repair Pending", "Yes", "repair-pending", "fail"),
        ("TPC Repair Pending", "Yes", "repair-pending", "fail"),
        ("Double Bit ECC", "61", "bad-pages", "warn"),
        ("GPU Recovery Action", "Drain and Reset", "recovery", "fail"),
        ("State", "In Progress", "fabric", "fail"),
        ("Status", "Insufficient Resources", "fabric", "fail"),
        ("HW Thermal Slowdown", "Active", "slowdown", "fail"),
        ("HW Power Brake Slowdown", "Active", "slowdown", "fail"),
        ("HW Slowdown", "Active", "slowdown", "warn"),
        ("Compute Mode", "Prohibited", "compute-mode", "fail"),
        ("Used", "70000 MiB", "memory-in-use", "warn"),
        ("Used", "GPU is lost", "gpu-lost", "fail"),
    ],
)
def test_a_fault_in_the_report(smi, name, value, code, status):
    smi.prints("-q", with_value(REPORT, name, value))
    assert [finding[:2] for finding in found(smi.run(health))] == [(code, status)]


@pytest.mark.parametrize(
    ("text", "status", "code"),
    [
        ("Failed to initialize NVML: Driver/library version mismatch\n", 18, "driver-mismatch"),
        ("Failed to initialize NVML: Unknown Error\n", 255, "access-revoked"),
        ("NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver.\n", 9, "nvml-start"),
        ("Unable to determine the device handle for GPU0000:A1:00.0: Unknown Error\n", 255, "gpu-lost"),
        ("No devices were found\n", 6, "no-gpus"),
        (
            "Unable to determine the device handle for GPU0: 0000:03:00.0: Unknown Error\n"
            "No devices were found\n",
            6,
            "gpu-lost",
        ),
        ("", 0, "no-answer"),
        ("\x00\xff\n  : :", 0, "no-answer"),
        pytest.param(REPORT[: REPORT.index("    Fabric")], 0, "no-answer", id="cut-short"),
        pytest.param(REPORT.replace(": 1\n", ": 2\n", 1), 0, "no-answer", id="a-gpu-short"),
    ],
)
def test_a_report_that_is_not_one_fails(smi, monkeypatch, text, status, code):
    smi.prints("-q", text)
    monkeypatch.setenv("STATUS", str(status))
    for check in (topology, health):
        assert [finding[:2] for finding in found(smi.run(check))] == [(code, "fail")]


def test_a_gpu_that_is_off_the_fabric_passes_alone(smi):
    smi.prints("-q", with_value(REPORT, "Status", "Not Supported"))
    result = smi.run(health)
    assert result.status.value == "pass"
    assert "off the NVLink fabric" in result.details[0]


@pytest.mark.parametrize("state", ["idle", "load"])
@pytest.mark.parametrize("name", SINGLE)
def test_a_real_gpu_does_not_fail(smi, name, state):
    for argument, file in {"-q": f"{state}-q", "-L": "L", "topo": "topo-m", "nvlink": "nvlink-s"}.items():
        smi.prints(argument, capture(f"nvidia-smi-text/{name}/{file}.txt"))
    assert smi.run(topology).status.value == "pass"
    result = smi.run(health)
    assert found(result) in ([], [("memory-in-use", "warn", "node")] * (state == "load"))
    assert "MiB in use" in result.details[0]
    assert ("no ECC count" in result.details[0]) == name.startswith("geforce")


def test_the_repair_flags_are_read_where_a_real_report_has_them(smi):
    report = capture("nvidia-smi-text/h200-590.48.01/idle-q.txt")
    for name in (
        "SRAM Threshold Exceeded",
        "Unrepairable Memory",
        "Channel Repair Pending",
        "TPC Repair Pending",
    ):
        smi.prints("-q", with_value(report, name, "Yes"))
        assert smi.run(health).status.value == "fail", name


def test_the_sram_threshold_may_be_for_root_alone(smi):
    smi.prints("-q", with_value(REPORT, "SRAM Threshold Exceeded", "Insufficient Permissions"))
    assert smi.run(health).status.value == "pass"


def test_a_real_mig_instance_has_its_own_memory(smi):
    smi.prints("-q", capture("nvidia-smi-text/h100-mig-590.48.01/idle-q.txt"))
    smi.prints("-L", capture("nvidia-smi-text/h100-mig-590.48.01/L.txt"))
    smi.machine.set_env(CUDA_VISIBLE_DEVICES="MIG-b5f35d4e-e3d4-dc8f-808b-e50881f1bef4")
    assert "17 of 20,096 MiB in use" in smi.run(health).details[0]


@pytest.mark.parametrize("mask", [None, "3", "2,0", "0,1,2,3"])
@pytest.mark.parametrize(
    ("name", "links", "count"),
    [("h100-sxm-8gpu", "aws-p5.48xlarge", 8), ("a100-sxm-4gpu", "aws-p4d.24xlarge", 4)],
)
def test_a_real_node_passes_whole_and_as_a_pod(smi, name, links, count, mask):
    smi.prints("-q", capture(f"nvidia-smi-text/{name}/q.txt"))
    smi.prints("topo", capture(f"nvidia-topo/{links}/topo-m.txt"))
    smi.machine.set_env(CUDA_VISIBLE_DEVICES=mask)
    result = smi.run(topology, limits={Limit.FAST_PEERS: 7})
    assert (result.status.value, len(result.gpus)) == ("pass", len(mask.split(",")) if mask else count)
    assert smi.run(health).status.value == "pass"


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("aws-p3.16xlarge", {"X": 8, "NV1": 16, "NV2": 16, "PHB": 24}),
        ("aws-g5.48xlarge", {"X": 8, "PHB": 56}),
        ("aws-g5.8xlarge", {"X": 1}),
    ],
)
def test_real_link_matrices(name, cells):
    paths = list(nvidia_smi.parse_matrix(capture(f"nvidia-topo/{name}/topo-m.txt")).values())
    assert {path: paths.count(path) for path in paths} == cells


def test_real_nvlink_states():
    text = capture("nvidia-smi-text/a100-nvlink/nvlink-s.txt").replace("25 GB/s", "<inactive>", 1)
    assert list(nvidia_smi.parse_nvlinks(text).values()) == [(11, 1), *[(12, 0)] * 7]


@pytest.mark.parametrize(
    ("name", "busy"),
    [
        ("a100-sxm4-v12", False),
        ("a10g", False),
        ("tesla-t4", False),
        ("rtx-3090-v12", False),
        ("rtx-4000-sff-ada-v13", False),
        ("rtx-3080-v13", True),
    ],
)
def test_real_readings_do_not_fail_through_nvml(cuda, name, busy):
    gpu = ElementTree.fromstring(capture(f"nvidia-smi-xml/{name}/q-x.xml")).find("gpu")
    sizes = [gpu.findtext(f"fb_memory_usage/{part}") for part in ("total", "used", "reserved")]
    cuda.machine.set_env(CUDA_VISIBLE_DEVICES="0")
    cuda.get(0, "MemoryInfo_v2", *(int(size.split()[0]) * MIB for size in sizes))
    cuda.get(0, "DisplayActive", int(gpu.findtext("display_active") == "Enabled"))
    cuda.get(0, "CurrPcieLinkWidth", gpu.findtext(".//current_link_width").rstrip("x"))
    assert found(cuda.run(topology)) == []
    assert found(cuda.run(health)) == [("memory-in-use", "warn", "node")] * busy
