"""The GPU as the engine sees it: devices, memory and streams, without any array framework."""
