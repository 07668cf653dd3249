from concurrent.futures import ThreadPoolExecutor

from support import BN, assert_same_bits, chain, python

import bn3dlab

SET_UP = f"""
        import os, threading, numpy as np, bn3dlab
        inputs = bn3dlab.make_inputs("{BN}", shape=(4, 8, 8, 16, 16))
        def call(threads=3):
            return bn3dlab.{BN}(**inputs, config={{"threads": threads, "tile": 512}}).tobytes()
"""


def test_calls_from_several_python_threads():
    def work(seed):
        inputs = bn3dlab.make_inputs(BN, shape=(4, 3 + seed, 8, 16, 16), seed=seed)
        expected = chain(inputs)
        for n in range(150):
            y = bn3dlab.bn3d_training_reduce_grad(**inputs, config={"threads": 1 + n % 4, "tile": 512})
            assert_same_bits(y, expected)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def test_a_child_forked_in_mid_call_gets_a_pool_of_its_own():
    code = """
        import psutil, signal
        expected, stop = call(), False
        def keep_busy():
            while not stop:
                call()
        busy = threading.Thread(target=keep_busy)
        busy.start()
        statuses = set()
        for _ in range(30):
            if (child := os.fork()) == 0:
                signal.alarm(60)
                os._exit(0 if call() == expected and psutil.Process().num_threads() == 3 else 1)
            statuses.add(os.waitpid(child, 0)[1])
        stop = True
        print(statuses)
    """
    assert python(SET_UP + code) == "{0}"


def test_idle_workers_sleep_and_all_variants_share_them():
    code = f"""
        import psutil, time
        me = psutil.Process()
        before = {{thread.id for thread in me.threads()}}
        call()
        bn3dlab.{BN}(**inputs, arithmetic="folded", config={{"threads": 3, "tile": 512}})
        workers = [psutil.Process(thread.id) for thread in me.threads() if thread.id not in before]
        for _ in range(200):
            time.sleep(0.05)
            if (states := [worker.status() for worker in workers]) == ["sleeping"] * 2:
                break
        print(states)
    """
    assert python(SET_UP + code) == "['sleeping', 'sleeping']"


def test_beside_torch_even_when_it_flushes_subnormals():
    code = """
        import torch
        inputs["grads"] *= np.float32(1e-40)
        inputs["diff_scale"][:] = inputs["diff_offset"][:] = 0
        expected = call(threads=1)
        assert np.frombuffer(expected, np.float32).any()
        torch.set_flush_denormal(True)
        for _ in range(20):
            torch.randn(300, 300).exp().sum()
            assert call() == expected
        print((torch.tensor([1e-30]) * 1e-10).item())
    """
    assert python(SET_UP + code) == "0.0", "torch's own setting must survive the calls"
