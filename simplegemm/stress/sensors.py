"""A GPU's temperature, power, clock and reasons for slowing down, through NVML."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pynvml

THROTTLE_REASONS = {
    "power cap": pynvml.nvmlClocksThrottleReasonSwPowerCap,
    "thermal": pynvml.nvmlClocksThrottleReasonSwThermalSlowdown,
    "hardware slowdown": pynvml.nvmlClocksThrottleReasonHwSlowdown,
    "hardware thermal": pynvml.nvmlClocksThrottleReasonHwThermalSlowdown,
    "power brake": pynvml.nvmlClocksThrottleReasonHwPowerBrakeSlowdown,
    "clock setting": pynvml.nvmlClocksThrottleReasonApplicationsClocksSetting,
    "sync boost": pynvml.nvmlClocksThrottleReasonSyncBoost,
}


@dataclass(frozen=True)
class Reading:
    """None for what the GPU does not tell."""

    celsius: int | None = None
    watts: float | None = None
    megahertz: int | None = None
    throttled: tuple[str, ...] = ()


class Sensors:
    def __init__(self, handle: Any) -> None:
        self.handle = handle

    def read(self) -> Reading:
        milliwatts = self._ask(pynvml.nvmlDeviceGetPowerUsage)
        reasons = self._ask(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons) or 0
        return Reading(
            self._ask(pynvml.nvmlDeviceGetTemperature, pynvml.NVML_TEMPERATURE_GPU),
            None if milliwatts is None else milliwatts / 1000,
            self._ask(pynvml.nvmlDeviceGetClockInfo, pynvml.NVML_CLOCK_SM),
            tuple(name for name, bit in THROTTLE_REASONS.items() if reasons & bit),
        )

    def _ask(self, query: Callable[..., Any], *arguments: int) -> Any:
        try:
            return None if self.handle is None else query(self.handle, *arguments)
        except pynvml.NVMLError:
            return None
