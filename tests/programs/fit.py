"""fit.py DIRECTORY EPOCHS [PAUSE]: Lightning, with a loss that is lowest in epoch 1.

With PAUSE, the job's first attempt takes that many seconds over each batch from epoch 2 on.
"""

import os
import sys
import time

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

LOSSES = [5.0, 1.0, 4.0, 3.0, 3.5, 3.2]
directory, epochs, *pause = sys.argv[1:]


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)

    def training_step(self, batch, _):
        if pause and self.current_epoch >= 2 and "SLURM_RESTART_COUNT" not in os.environ:
            print("pausing", flush=True)
            time.sleep(float(pause[0]))
        return self.layer(batch).square().mean()

    def validation_step(self, *_):
        self.log("loss", LOSSES[self.current_epoch])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


torch.manual_seed(0)
best = ModelCheckpoint(directory, "best-{epoch}", monitor="loss")
latest = ModelCheckpoint(directory, "latest", enable_version_counter=False)
trainer = lightning.Trainer(
    default_root_dir=directory,
    max_epochs=int(epochs),
    callbacks=[best, latest],
    logger=False,
    enable_progress_bar=False,
)
data = torch.utils.data.DataLoader(torch.ones(20, 2))
# With no path, Lightning takes the checkpoint that it wrote when it requeued the job.
is_requeued = any(name.startswith("hpc_ckpt") for name in os.listdir(directory))
path = f"{directory}/latest.ckpt"
trainer.fit(Model(), data, data, ckpt_path=path if os.path.exists(path) and not is_requeued else None)
weights = torch.load(best.best_model_path)["state_dict"]["layer.weight"].tolist()
print("best:", os.path.basename(best.best_model_path), weights)
