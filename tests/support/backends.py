"""Choosing a back end for a test."""


def use_backend(monkeypatch, name):
    """Make everything from now on choose the named back end, on whatever device."""
    from lit_rl import backends
    from lit_rl.backends.cpu import Cpu
    from lit_rl.backends.cuda import Cuda
    from lit_rl.backends.portable import Portable

    kind = {"cpu": Cpu, "portable": Portable, "cuda": Cuda}[name]
    monkeypatch.setattr(backends, "choose", lambda device, compile=True: (kind if compile else Portable)(device))
    if name == "cuda":
        # torch refuses flex's backward on a CPU, though it is right there without Inductor.
        monkeypatch.setattr("torch.nn.attention.flex_attention._validate_device", lambda *_: None)
        # Flex there also multiplies by the whole cache and by every padded token, so they had best be few.
        monkeypatch.setattr(Cuda, "micro_batch_tokens", 128)
        monkeypatch.setattr(Cuda, "row_counts", (32,))
        monkeypatch.setattr(Cuda, "ridge_tokens", 0)  # drafts have tests of their own, and would double what compiles
        monkeypatch.setattr("lit_rl.samplers.decoders.MOST_ROWS", 32)
        monkeypatch.setattr("lit_rl.modules.sizing.USUAL_CACHE_BYTES", 1e6)
