"""Rescaling a whole recipe: one pure function from a config and a batch size to a config."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from mmadapt._core import rules as table
from mmadapt._core.recipe import (
    HOOK_NAME,
    Lineage,
    Path,
    check_supported,
    configured_batch_size,
    copy_tree,
    counts_iterations,
    dotted,
    hook_specs,
    loader_batch_size,
    loader_batch_sizes,
    loader_specs,
    lookup,
    name_only,
    nested_dicts,
    refuse,
    scheduler_specs,
    type_name,
)
from mmadapt._core.rulebook import (
    ClassFacts,
    RuleBook,
    UserRules,
    describe_gaps,
    parse_rules,
    table_row,
)
from mmadapt._core.rules import Field, Kind, Row
from mmadapt._core.scaling import Phase, Scaler

NO_END = 10**9  # mmengine's INF
# Finds the class that a spec builds. The first argument is a role of Lineage, or 'constructor'.
FindClass = Callable[[str, Mapping[str, Any]], ClassFacts | None]


@dataclass(frozen=True)
class Change:
    path: Path
    old: Any
    new: Any

    @property
    def setting(self) -> str:
        return dotted(self.path)


@dataclass(frozen=True)
class Fitted(Change):
    """A setting that follows the length of the run.

    Attributes:
        units: What the old and the new value count.
        attribute: Where a built object keeps it.
        follow: Gives that attribute's new value from its old one.
    """

    reason: str
    units: tuple[str, str] = ('', '')
    attribute: str = ''
    follow: Callable[[Any], Any] | None = None


@dataclass
class Rescaled:
    """A rescaled config, what changed in it, and the scaler to apply to objects already built.

    Attributes:
        book: The rules that were followed.
        arguments: For each ``'Class.name'`` that changed in a spec, the values that it had.
        classes: The names of the classes in the config, with their bases.
        gaps: By class name, words for what may have settings that no rule covers.
        fitted: Those of the changes that ``mode='finetune'`` has made for the run's length.
    """

    config: dict[str, Any]
    scaler: Scaler
    changes: list[Change] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    book: RuleBook = field(default_factory=RuleBook)
    arguments: dict[str, list[Any]] = field(default_factory=dict)
    classes: list[str] = field(default_factory=list)
    gaps: dict[str, str] = field(default_factory=dict)
    fitted: list[Fitted] = field(default_factory=list)

    def set(self, path: Path, new: Any, default: Any = None) -> None:
        parent = lookup(self.config, path[:-1])
        old = parent.get(path[-1], default)
        if new != old:
            parent[path[-1]] = new
            self.changes.append(Change(path, old, new))


def rescale(
    config: Mapping[str, Any],
    batch_size: int,
    scale: float,
    lr_factor: float,
    *,
    run_length: tuple[int, int] | None = None,
    lineage: Lineage = name_only,
    keeps_clock: bool = False,
    rules: UserRules | None = None,
    find_class: FindClass = lambda role, spec: None,
    built: Sequence[tuple[str, ClassFacts]] = (),
) -> Rescaled:
    """Rewrite a recipe for another batch size, and take ``AutoBatchSizeHook`` out of it.

    Args:
        config: The recipe, as plain dicts and lists. It is not changed.
        batch_size: The new batch size of each rank.
        scale: k, the new global batch over the one that the recipe was tuned for.
        lr_factor: f, what learning rates are multiplied by.
        run_length: The iterations of an epoch-based run, before and after.
        lineage: Lets a subclass follow the rules of its base.
        keeps_clock: Whether ``batch_size`` is a rank's share of the recipe's global batch.
            ``num_batch_per_epoch`` then counts such batches, and per-batch settings stay.
        rules: The option of that name. By default, that of the config's own hook.
        find_class: Lets a class declare its own rules.
        built: The roles and classes of the run's objects, which the config may not all name.

    Raises:
        AdaptError: The recipe has a part that cannot be rescaled.
    """
    check_supported(config)
    if counts_iterations(config):
        max_iters = config['train_cfg']['max_iters']
        run_length = max_iters, Scaler(scale, lr_factor).count(max_iters)
    phases = [
        Phase(spec.get('begin', 0), end, _scheduler_row(lineage('scheduler', spec)).shortest)
        for _, spec in scheduler_specs(config)
        if not spec.get('by_epoch', True)
        and spec.get('begin', 0) < (end := spec.get('end', (run_length or [0])[0])) < NO_END
    ]
    growth = 1.0 if keeps_clock else batch_size / configured_batch_size(config)
    own = (spec for _, spec in hook_specs(config) if HOOK_NAME in lineage('hook', spec))
    user_rules = parse_rules(next(own, {}).get('rules') if rules is None else rules)
    result = Rescaled(
        copy_tree(config),
        Scaler(scale, lr_factor, phases, run_length, growth),
        book=RuleBook(user_rules, counts_iterations(config)),
    )

    def facts(role: str, spec: Mapping[str, Any]) -> ClassFacts:
        names = name_only if role == 'constructor' else lineage
        return _note_class(result, role, find_class(role, spec) or ClassFacts(names(role, spec)))

    _rescale_loaders(result, batch_size, keeps_clock)
    _rescale_optimizers(result, facts, keeps_clock)
    if counts_iterations(config):
        _apply_row(result, ('train_cfg',), table.ITERATION_LOOP)
        if run_length and (longer := result.config['train_cfg']['max_iters']) > run_length[1]:
            result.warnings.append(
                f'The run takes {longer} iterations, not {run_length[1]}, so that no phase of '
                'its schedule is empty. Lower max_scale to see no more samples than configured.'
            )
    for path, spec in scheduler_specs(config):
        _rescale_scheduler(result, path, facts('scheduler', spec))
    for path, spec in hook_specs(config):
        _rescale_hook(result, path, facts('hook', spec), configured_batch_size(config))
    for path, spec in nested_dicts(config.get('model'), ('model',)):
        if 'type' in spec:
            model = facts('model', spec)
            _apply_row(result, path, result.book.row('model', model), owner=model)
        elif path[-1] in table.MODEL_SECTIONS:
            _apply_row(result, path, table.MODEL_SECTIONS[str(path[-1])])
    if (scale, lr_factor) != (1, 1):
        _warn_of_gaps(result, built)
    _remove_own_hook(result.config, lineage)
    return result


def shortest_epoch(config: Mapping[str, Any], lineage: Lineage = name_only) -> int:
    """The fewest iterations per epoch with which no converted scheduler becomes too short."""
    shortest = 1
    for _, spec in scheduler_specs(config):
        if spec.get('convert_to_iter_based'):
            begin, end = (
                spec.get('begin', 0),
                spec.get('end', config['train_cfg'].get('max_epochs')),
            )
            steps = _scheduler_row(lineage('scheduler', spec)).shortest
            if end is not None and end > begin:
                # Each end is rounded down by itself, which can cost a fractional range a step.
                steps += bool(begin % 1)
                shortest = max(shortest, int(-(-steps // (end - begin))))
    return shortest


def _scheduler_row(names: Sequence[str]) -> Row:
    return table_row('scheduler', names) or Row()


def _note_class(result: Rescaled, role: str, facts: ClassFacts) -> ClassFacts:
    result.classes += facts.names
    if gap := result.book.gap(role, facts):
        result.gaps[facts.names[0]] = gap
    return facts


def _warn_of_gaps(result: Rescaled, built: Sequence[tuple[str, ClassFacts]]) -> None:
    for role, facts in built:
        _note_class(result, role, facts)
    if result.gaps:
        result.warnings.append(describe_gaps(result.gaps))
    if unused := [name for name in result.book.user_rules if name not in result.classes]:
        result.warnings.append(
            f'rules= names {", ".join(unused)}, but the run has no such hook, scheduler, module '
            'or optimizer constructor.'
        )


def _apply_row(
    result: Rescaled,
    path: Path,
    row: Row,
    kinds: Sequence[Kind] = tuple(Kind),
    defaults: Mapping[str, Any] | None = None,
    owner: ClassFacts | None = None,
) -> None:
    settings = {**(defaults or {}), **lookup(result.config, path)}
    for name, new in result.scaler.apply(row, settings, kinds).items():
        old = settings.get(name, row.fields[name].default)
        result.set((*path, name), new, old)
        if owner:
            result.arguments.setdefault(f'{owner.names[0]}.{name}', []).append(old)


def _rescale_loaders(result: Rescaled, batch_size: int, keeps_clock: bool) -> None:
    sizes = loader_batch_sizes(result.config, batch_size)
    for (path, loader), new in zip(loader_specs(result.config), sizes):
        old = loader_batch_size(loader)
        if new == old:
            continue
        result.set((*path, 'batch_size'), new, default=1)
        for key in ('sampler', 'batch_sampler'):
            if 'batch_size' in (loader.get(key) or {}):
                result.set((*path, key, 'batch_size'), new)
        if loader.get('num_batch_per_epoch'):
            # Rounded down, because a longer slice could run past the end of the data set.
            count = loader['num_batch_per_epoch']
            batches = max(
                int(count / result.scaler.scale) if keeps_clock else count * old // new, 1
            )
            result.set((*path, 'num_batch_per_epoch'), batches)


def _rescale_optimizers(
    result: Rescaled, facts: Callable[[str, Any], ClassFacts], keeps_clock: bool
) -> None:
    rows: dict[Path, Row] = {}
    for path, spec in nested_dicts(result.config['optim_wrapper'], ('optim_wrapper',)):
        if 'constructor' in spec or len(path) == 1:
            kind = spec.get('constructor', 'DefaultOptimWrapperConstructor')
            constructor = facts('constructor', {'type': kind, '_scope_': spec.get('_scope_')})
            rows[path] = result.book.row('constructor', constructor)
        nearest = max((at for at in rows if path[: len(at)] == at), key=len)
        fields = {name: each for name, each in rows[nearest].fields.items() if name in spec}
        for name in [name for name, each in fields.items() if each.kind is Kind.LOADER_BATCH]:
            fields[name] = Field(Kind.PER_BATCH)
            if keeps_clock:  # Times the ranks, a rank's share gives the recipe's global batch.
                result.set((*path, name), configured_batch_size(result.config))
        if isinstance(spec.get('lr'), (int, float)):
            fields['lr'] = Field(Kind.LR)
        _apply_row(result, path, Row(fields))
    # mmengine multiplies the LR by batch / base_batch_size, and that ratio must not grow too.
    base = (result.config.get('auto_scale_lr') or {}).get('base_batch_size')
    if base:
        grown = round(base * result.scaler.scale, 9)
        result.set(('auto_scale_lr', 'base_batch_size'), int(grown) if grown % 1 == 0 else grown)


def _rescale_scheduler(result: Rescaled, path: Path, facts: ClassFacts) -> None:
    spec, scaler, names = lookup(result.config, path), result.scaler, facts.names
    by_iteration = not spec.get('by_epoch', True)
    kinds = list(Kind) if by_iteration else [Kind.LR, Kind.PER_BATCH]
    if spec.get('convert_to_iter_based'):
        kinds += [Kind.DECAY, Kind.EMA_MOMENTUM]
    moves_lr = spec.get('param_name') == 'lr' or any('LR' in name for name in names)
    row = result.book.row('scheduler', facts)
    fields = {
        name: each
        for name, each in row.fields.items()
        if name not in ('begin', 'end') and (each.kind is not Kind.LR or each.declared or moves_lr)
    }
    for name, each in fields.items():
        if each.declared and facts.arguments and name not in {**facts.arguments, **spec}:
            refuse(f'{names[0]}.{name} has a rule, but is not an argument')

    old_step = spec.get('step_size') if 'step_size' in fields else None
    _apply_row(result, path, Row(fields), kinds)
    if by_iteration:
        for key in ('begin', 'end'):
            if spec.get(key, NO_END) < NO_END:
                result.set((*path, key), scaler.count(spec[key]))
        exact_step = (old_step or 0) / scaler.scale
        if exact_step > 1 and abs(spec['step_size'] / exact_step - 1) > 0.05:
            result.warnings.append(
                f'The step_size of {names[0]} would be {exact_step:.2f} iterations and is '
                f'rounded to {spec["step_size"]}, which changes the pace of its decay.'
            )


def _rescale_hook(result: Rescaled, path: Path, facts: ClassFacts, configured: int) -> None:
    spec, row = lookup(result.config, path), result.book.row('hook', facts)
    if spec.get('batch_size') == configured:
        row = replace(row, fields={'batch_size': Field(Kind.PER_BATCH), **row.fields})
    ema_type = type_name({'type': spec.get('ema_type', '')})
    _apply_row(result, path, row, defaults=table.EMA_DEFAULTS.get(ema_type), owner=facts)


def _remove_own_hook(config: dict[str, Any], lineage: Lineage) -> None:
    own = [path for path, spec in hook_specs(config) if HOOK_NAME in lineage('hook', spec)]
    for group, key in reversed(own):
        if isinstance(config[str(group)], tuple):
            config[str(group)] = list(config[str(group)])
        del config[str(group)][key]
