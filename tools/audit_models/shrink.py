"""Shrinking a model's config by general rules, until a step takes a few milliseconds.

Widths are divided, repeated blocks are cut to one or two, and every count that caps something is
lowered so far that the small samples reach it.
"""

from __future__ import annotations

import inspect
import re
from dataclasses import dataclass
from typing import Any

from mmengine import Config
from mmengine.registry import MODELS

from mmadapt._engine.packages import package_folder
from tools.audit_models.narrow_layers import narrow_layers, narrowed

CLASSES, STUFF_CLASSES = 5, 2
_WIDTH = re.compile(r'(channels?|dims?|dims_outer|width|planes|num_feats|growth_rate)(_list)?$')
_DEPTH = re.compile(
    r'^(depths|layers|num_layers|num_blocks|stacked_convs|num_convs|num_modules|stack_times|'
    r'decoder_depth|num_transformer_layers|stage_blocks|num_csp_blocks|num_residual_blocks)$'
)
_PRETRAINED = re.compile('pretrained|teacher_ckpt')
_AT_MOST = dict(
    # Proposals, queries and points
    nms_pre=24,
    nms_post=24,
    max_per_img=16,
    num=8,
    num_queries=12,
    num_proposals=8,
    num_points=32,
    num_dn_queries=12,
    pre_anchor_topk=8,
    # Caps on a batch
    max_num_grid=3,
    max_masks_to_train=4,
    topk_masks_per_img=4,
    min_kept=3200,  # OHEM keeps the hardest pixels, and at random weights nearly all are hard.
    # Queues, and what waits for many iterations
    queue_len=8,
    num_prototypes=8,
    update_iter_interval=1,
    warmup_iters=2,
    interval=1,
)
_TABLES = ('arch_zoo', 'arch_settings')


@dataclass(frozen=True)
class Shrinking:
    """One way to shrink a model.

    Attributes:
        divisor: What widths are divided by.
        keeps_backbone: Leave the backbone as wide as it is, since it has no setting for that.
        in_layers: Leave the widths in the config, and narrow each layer as it is built.
        most_weights: A larger result is given up, for the next way.
    """

    divisor: int
    keeps_backbone: bool = False
    in_layers: bool = False
    most_weights: int = 4_000_000

    def apply(self, model: dict, side: int) -> dict:
        """The shrunk config. It also shrinks classes, for the whole process."""
        if self.in_layers:
            narrow_layers(self.divisor)
        rules = _Rules(1 if self.in_layers else self.divisor, side)
        shrunk = rules.node({k: v for k, v in model.items() if k != 'backbone'})
        if 'backbone' in model:
            backbone_rules = _Rules(1, side) if self.keeps_backbone else rules
            shrunk['backbone'] = backbone_rules.value('backbone', model['backbone'])
        if self.keeps_backbone:
            for old, new in zip(_fed_by_backbone(model), _fed_by_backbone(shrunk)):
                new['in_channels'] = old['in_channels']
        return shrunk


# From the cheapest. A family takes the first under which it trains.
SHRINKINGS = (
    Shrinking(8, most_weights=900_000),
    Shrinking(8, in_layers=True),
    Shrinking(8),
    Shrinking(4),
    Shrinking(8, keeps_backbone=True),
    Shrinking(1),
)


def _fed_by_backbone(model: dict) -> list[dict]:
    def parts(*names: str) -> list[dict]:
        listed = (model.get(name) or [] for name in names)
        flat = (part for each in listed for part in ([each] if isinstance(each, dict) else each))
        return [part for part in flat if 'in_channels' in part]

    return parts('neck')[:1] or parts('head', 'cls_head', 'decode_head', 'auxiliary_head')


class _Rules:
    def __init__(self, divisor: int, side: int) -> None:
        self._divisor, self._side = divisor, side
        self._done: set[tuple[type, str]] = set()

    def node(self, node: dict) -> dict:
        with MODELS.switch_scope_and_registry(node.get('_scope_')) as registry:
            kind = registry.get(node['type']) if isinstance(node.get('type'), str) else None
        shrunk = {key: self.value(key, value) for key, value in node.items()}
        if 'widen_factor' in node:  # It multiplies the widths beside it.
            shrunk.update({key: node[key] for key in node if _WIDTH.search(str(key))})
        if inspect.isclass(kind):
            self._shrink_tables(kind)
            if kind.__name__ == 'DINO':
                self._shrink_dinos_encoding()
            for key, default in _defaults(kind).items():
                is_multiplied = 'widen_factor' in node and _WIDTH.search(key)
                if (
                    key not in node
                    and not is_multiplied
                    and (value := self.value(key, default)) != default
                ):
                    shrunk[key] = value
        is_cut = isinstance(node.get('num_layers'), int)
        if is_cut and isinstance(outputs := node.get('out_indices'), (list, tuple)):
            shrunk.update(num_layers=len(outputs), out_indices=[*range(len(outputs))])
        return shrunk

    def value(self, key: Any, value: Any) -> Any:
        if not isinstance(key, str):
            return value
        if _PRETRAINED.search(key) and isinstance(value, str):
            return None
        if key == 'teacher_config':
            teacher = Config.fromfile(f'{package_folder("mmdet")}/.mim/{value}').to_dict()
            return dict(model=self.node(teacher['model']))
        if key == 'init_cfg':
            return None if 'checkpoint' in repr(value) else value
        if isinstance(value, dict):
            return self.node(value)
        if key == 'class_weight' and isinstance(value, list):
            return _class_weights(value)
        if key in ('inflate', 'non_local') and isinstance(value, tuple):  # a flag for each block
            return tuple((max(each),) if isinstance(each, tuple) else each for each in value)
        if key == 'pad_small_map':  # The last stages are smaller than a window now.
            return True
        if key == 'random_size_range':
            return self._side - 32, self._side + 32
        if isinstance(value, (list, tuple)):
            items = [self.value(key, each) for each in value]
            if _DEPTH.search(key):  # The stages are many, so one block in each is enough.
                items = [min(each, 1) if type(each) is int else each for each in items]
            return type(value)(items)
        if key in ('widen_factor', 'deepen_factor') and value:
            return min(value, 1 / self._divisor if key == 'widen_factor' else 0.1)
        return self._number(key, value) if type(value) is int else value

    def _number(self, key: str, value: int) -> int:
        if key in ('num_classes', 'num_things_classes'):
            return min(value, CLASSES)
        if key == 'num_stuff_classes':
            return min(value, STUFF_CLASSES)
        if key in ('img_size', 'image_size', 'input_size', 'size') and value >= 64:
            return self._side
        if key == 'num_patches':  # of an image of 224 pixels
            return value * self._side**2 // 224**2
        if _WIDTH.search(key) or key == 'num_groups':
            return narrowed(value, self._divisor)
        return min(value, 2 if _DEPTH.search(key) else _AT_MOST.get(key, value))

    def _shrink_tables(self, kind: type) -> None:
        """A backbone looks its ``arch`` or ``depth`` up in a table of its class."""
        for base in kind.__mro__:
            for name in _TABLES:
                if (
                    isinstance(table := vars(base).get(name), dict)
                    and (base, name) not in self._done
                ):
                    self._done.add((base, name))
                    setattr(base, name, {key: self._row(row) for key, row in table.items()})

    def _shrink_dinos_encoding(self) -> None:
        from mmdet.models.layers.transformer.utils import coordinate_to_encoding

        width, *others = coordinate_to_encoding.__defaults__
        coordinate_to_encoding.__defaults__ = (width // self._divisor, *others)

    def _row(self, row: Any) -> Any:
        if isinstance(row, dict):
            return self.node(row)
        if isinstance(row, tuple):  # ResNet's (block, depths) or Darknet's (depths, widths)
            return tuple((1,) * len(each) if _are_depths(each) else each for each in row)
        return row


def _are_depths(value: Any) -> bool:
    return isinstance(value, tuple) and all(type(each) is int for each in value)


def _defaults(kind: type) -> dict[str, Any]:
    """The constructor's defaults, with those of the bases to which it passes arguments on."""
    found: dict[str, Any] = {}
    for base in kind.__mro__:
        if '__init__' in vars(base):
            parameters = inspect.signature(base.__init__).parameters.values()
            for each in parameters:
                found.setdefault(each.name, each.default)
            if not any(each.kind is each.VAR_KEYWORD for each in parameters):
                break
    return {
        key: value
        for key, value in found.items()
        if isinstance(value, (int, float, dict, list, tuple))
    }


def _class_weights(weights: list[float]) -> list[float]:
    if weights[-1] != 0.1:  # That is the weight of "no object".
        return weights[:CLASSES]
    is_panoptic = len(weights) == 134
    return [*weights[: CLASSES + STUFF_CLASSES * is_panoptic], 0.1]
