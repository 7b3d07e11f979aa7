"""Write this folder's samples, with libraries that the tests do not install.

    pip install keras flax omegaconf && python make.py && torchrun --nproc-per-node 2 make.py

They are from Keras 3.16, Flax 0.12, OmegaConf 2.4 and PyTorch 2.13.
"""

import os
import pickle

import numpy as np
import torch

WEIGHT = np.arange(20, dtype=np.float32).reshape(5, 4)


def keras_model(activation="relu"):
    import keras

    shared, x = keras.layers.Dense(4, activation), keras.Input((5,))
    summed = keras.layers.Add()([shared(x), shared(x)])
    last = keras.layers.Dense(1, dtype="bfloat16", kernel_initializer="ones")
    model = keras.Model(x, last(summed))
    shared.kernel.assign(WEIGHT)
    return model


def on_one_process():
    os.environ["KERAS_BACKEND"] = "jax"
    import jax.numpy as jnp
    from flax import serialization
    from omegaconf import OmegaConf

    keras_model().save("first.keras")
    keras_model().save("second.keras")  # its layers have other names
    keras_model("gelu").save("gelu.keras")
    os.makedirs("keras_shards", exist_ok=True)
    keras_model().save_weights("keras_shards/model.weights.json", max_shard_size=8e-8)
    tree = {"params": {"w": jnp.asarray(WEIGHT, jnp.bfloat16)}, "step": 3, "lr": np.float32(0.5)}
    with open("jax.pkl", "wb") as file:
        pickle.dump(tree, file)
    for name, size in (("flax.msgpack", 2**30), ("flax_chunked", 16)):
        serialization.MAX_CHUNK_SIZE = size
        with open(name, "wb") as file:
            file.write(serialization.to_bytes(tree))
    torch.save({"config": OmegaConf.create({"lr": 0.5, "net": {"sizes": [5, 4]}})}, "omegaconf.pt")


def on_two_ranks():
    from torch.distributed import checkpoint, init_device_mesh
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    mesh = init_device_mesh("cpu", (2,))
    ways = {"rows": Shard(0), "columns": Shard(1), "copies": Replicate()}
    model = {key: distribute_tensor(torch.tensor(WEIGHT), mesh, [way]) for key, way in ways.items()}
    state = {"model": model, "step": 3}
    checkpoint.save(state, checkpoint_id="two_ranks")
    checkpoint.save(state, checkpoint_id="two_ranks_apart", use_collectives=False)
    torch.save(model, f"dtensors_{mesh.get_rank()}.pt")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    (on_two_ranks if "RANK" in os.environ else on_one_process)()
