"""Draws docs/bar.png: trains the demo's model on two ranks in a terminal emulator, and pictures its screen.

Run `python -m docs.site.bar_picture` in the environment of `make test`.
"""

from pathlib import Path

import lightning as L
import pyte
import torch
from matplotlib import get_data_path
from PIL import Image, ImageDraw, ImageFont

from lightning_ext import Bucketing, BucketLoader, GlobalProgressBar, PadCollator, TokenMeanLoss
from rankwise.demo import LanguageModel, TokenDataset, standard_library_texts
from tests.terminal import SNAPSHOT, record, snapshot

COLUMNS, ROWS = 80, 24
FONT_SIZE, CELL_WIDTH, CELL_HEIGHT, MARGIN = 30, 18, 44, 28  # in pixels
BACKGROUND = "#161b22"
COLORS = {"default": "#e6edf3", "green": "#3fb950", "cyan": "#56c8d8", "brightblack": "#545d68"}


class Module(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = LanguageModel(width=48)

    def training_step(self, batch: dict, batch_idx: int) -> torch.Tensor:
        loss = self.model(batch)
        self.log_dict({"loss": loss, "lr": self.optimizers().param_groups[0]["lr"]}, prog_bar=True)
        return loss

    def validation_step(self, batch: dict, batch_idx: int) -> None:
        if (self.current_epoch, batch_idx) == (1, 6):
            if self.global_rank == 0:
                snapshot()
            self.trainer.should_stop = True
        loss = self.model(batch)
        self.log_dict({"val_loss": loss, "val_perplexity": loss.exp()}, prog_bar=True, sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


def train() -> None:
    L.seed_everything(0, verbose=False)
    data = TokenDataset(standard_library_texts(1600))
    parts = torch.utils.data.random_split(data, [0.75, 0.25])
    loaders = [
        BucketLoader(part, [data.lengths[index] for index in part.indices], max_tokens=2048, collate_fn=PadCollator())
        for part in parts
    ]
    callbacks = [Bucketing(), TokenMeanLoss(count="labels"), GlobalProgressBar()]
    quiet = {"logger": False, "enable_checkpointing": False, "enable_model_summary": False}
    job = {"accelerator": "cpu", "devices": 2, "strategy": "ddp", "max_epochs": 4, "val_check_interval": 0.4}
    L.Trainer(callbacks=callbacks, **job, **quiet).fit(Module(), *loaders)


def draw(screen: pyte.Screen) -> Image.Image:
    """The lines beneath the cursor, which are the bar."""
    rows = [row for row in range(screen.cursor.y, ROWS) if screen.display[row].strip()]
    folder = Path(get_data_path(), "fonts", "ttf")
    regular, bold = (ImageFont.truetype(folder / f"DejaVuSansMono{kind}.ttf", FONT_SIZE) for kind in ("", "-Bold"))
    image = Image.new("RGB", (COLUMNS * CELL_WIDTH + 2 * MARGIN, len(rows) * CELL_HEIGHT + 2 * MARGIN), BACKGROUND)
    pen = ImageDraw.Draw(image)
    for line, row in enumerate(rows):
        for column, cell in screen.buffer[row].items():
            place = MARGIN + column * CELL_WIDTH, MARGIN + line * CELL_HEIGHT
            pen.text(place, cell.data, COLORS[cell.fg], bold if cell.bold else regular)
    return image


if __name__ == "__main__":
    screen = pyte.Screen(COLUMNS, ROWS)
    pyte.Stream(screen).feed(record(train, world=2, columns=COLUMNS, rows=ROWS).partition(SNAPSHOT)[0])
    draw(screen).save(Path(__file__).parents[1] / "bar.png", optimize=True)
