"""Adapters that peft saved, and peft's merged model as the oracle for them."""

from copy import deepcopy
from dataclasses import replace

import peft
import torch


def write_adapter(model, folder, size=1.0, **options):
    """Returns the checkpoint with the merged oracle. `size` scales every update."""
    torch.manual_seed(1)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 2, "target_modules": "all-linear"} | options)
    adapted = peft.get_peft_model(deepcopy(model.oracle), config)
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(0, 0.2 * size)
    adapted.save_pretrained(folder, save_embedding_layers=False)  # or it would ask the hub
    return replace(model, oracle=adapted.merge_and_unload().eval())
