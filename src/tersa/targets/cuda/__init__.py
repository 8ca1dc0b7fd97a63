"""NVIDIA GPUs, in PyTorch. All but the recording of CUDA graphs also runs on a CPU, where it is tested."""
