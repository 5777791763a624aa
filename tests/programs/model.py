"""A Lightning model whose loss is lowest in epoch 1. With $PAUSE, a first attempt is slow from epoch 2 on."""

import os
import time

import lightning
import torch

LOSSES = [5.0, 1.0, 4.0, 3.0, 3.5, 3.2]
torch.manual_seed(0)
data = torch.utils.data.DataLoader(torch.ones(20, 2))


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)

    def training_step(self, batch, _):
        if "PAUSE" in os.environ and self.current_epoch >= 2 and "SLURM_RESTART_COUNT" not in os.environ:
            print("pausing", flush=True)
            time.sleep(3)
        return self.layer(batch).square().mean()

    def validation_step(self, *_):
        self.log("loss", LOSSES[self.current_epoch])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)

    def on_fit_end(self):
        best = self.trainer.checkpoint_callback.best_model_path
        print("\nbest:", os.path.basename(best), torch.load(best)["state_dict"]["layer.weight"].tolist())
