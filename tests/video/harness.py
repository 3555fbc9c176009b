"""Clips, and real Runners on real mmaction2 datasets whose model only notes what it is given."""

import hashlib
import os
from pathlib import Path

import av
import mmengine.runner.runner
import numpy as np
import torch
from mmengine.config import Config
from mmengine.evaluator import BaseMetric
from mmengine.hooks import Hook
from mmengine.model import BaseModel
from mmengine.runner import Runner

import mmadapt.compat  # noqa: F401
from mmadapt._engine.loader import stop_train_workers
from mmadapt._video import hook
from mmadapt._video.estimate import Timings
from mmadapt._video.storage.layout import footprint

OPEN = dict(type='DecordInit')
SAMPLE = dict(type='SampleFrames', clip_len=2, frame_interval=3, num_clips=2)
DECODE = dict(type='DecordDecode')
RESIZE = dict(type='Resize', scale=(-1, 40))
AUGMENT = [
    dict(type='RandomResizedCrop'),
    dict(type='Resize', scale=(32, 32), keep_ratio=False),
    dict(type='Flip', flip_ratio=0.5),
]
JITTER = dict(type='ColorJitter', hue=0)  # mmaction2's hue shift overflows on NumPy 2
META_KEYS = (
    *('img_shape', 'original_shape', 'frame_inds', 'crop_bbox', 'flip', 'scale_factor'),
    *('filename', 'total_frames', 'avg_fps', 'input_shape', 'crop_quadruple', 'sample_idx'),
)
PACK = [
    dict(type='FormatShape', input_format='NCTHW'),
    dict(type='PackActionInputs', meta_keys=META_KEYS),
]
TRAIN = [OPEN, SAMPLE, DECODE, RESIZE, *AUGMENT, *PACK]
FIXED = [OPEN, dict(SAMPLE, test_mode=True), DECODE, RESIZE, dict(type='CenterCrop', crop_size=32)]
FIXED += PACK
# The first resize changes nothing, so exact records hold YUV.
NATIVE = [OPEN, SAMPLE, DECODE, dict(RESIZE, scale=(-1, 48)), *AUGMENT, *PACK]
FORMATS = ('raw', 'jpeg', 'proxy')
VIDEOS = 12
EPOCH_BYTES = VIDEOS * footprint(4 * 32 * 32 * 3)
OVERHEAD = 100_000


def write_clip(path, seed=0, *, codec='libx264', frames=40, size=(64, 48), **how):
    """Moving colour stripes, different in every frame. ``how`` makes the odd kinds."""
    width, height = size
    random = np.random.RandomState(seed)
    y, x = np.mgrid[:height, :width]
    waves = random.uniform(0.05, 0.3, (3, 3))
    with av.open(str(path), 'w') as container:
        stream = container.add_stream(codec, rate=25, options={'g': '12', **how.get('options', {})})
        stream.width, stream.height = size
        stream.pix_fmt = how.get('pix_fmt', 'yuv420p')
        stream.codec_context.thread_count = 1
        for name, value in how.get('tags', {}).items():
            setattr(stream.codec_context, name, value)
        other = container.add_stream('libx264', rate=25) if how.get('second_stream') else None
        if other:
            other.width, other.height = how['second_stream']
        time = how.get('first_pts', 0)
        for number in range(frames):
            planes = [127 + 120 * np.sin(a * x + b * y + c * number) for a, b, c in waves]
            frame = av.VideoFrame.from_ndarray(np.dstack(planes).astype(np.uint8), format='rgb24')
            frame.pts = time
            time += random.randint(1, 4) if how.get('variable_rate') else 1
            container.mux(stream.encode(frame))
            if other:
                negative = av.VideoFrame.from_ndarray(255 - frame.to_ndarray(), format='rgb24')
                container.mux(other.encode(negative))
        for each in filter(None, (stream, other)):
            container.mux(each.encode())
    if how.get('rotate'):
        data = Path(path).read_bytes()
        matrix = data.rindex(b'tkhd') + 44
        quarter_turn = np.array([0, 1 << 16, 0, -(1 << 16), 0, 0, 0, 0, 1 << 30], '>i4').tobytes()
        Path(path).write_bytes(data[:matrix] + quarter_turn + data[matrix + 36 :])
    return path


def cut_clip(source, path, keyframe):
    """Copy the packets from this keyframe on, as ``ffmpeg -ss ... -c copy`` does."""
    with av.open(str(source)) as whole, av.open(str(path), 'w') as part:
        stream = part.add_stream_from_template(whole.streams.video[0])
        packets = [packet for packet in whole.demux(video=0) if packet.size]
        start = [at for at, packet in enumerate(packets) if packet.is_keyframe][keyframe]
        for packet in packets[start:]:
            packet.stream = stream
            part.mux(packet)


def video_dataset(folder, pipeline=TRAIN, **options):
    return {
        'type': 'VideoDataset',
        'ann_file': str(Path(folder) / 'list.txt'),
        'data_prefix': dict(video=str(folder)),
        'pipeline': pipeline,
        **options,
    }


def write_list(folder, names):
    lines = [f'{name} {label}\n' for label, name in enumerate(names)]
    (Path(folder) / 'list.txt').write_text(''.join(lines))
    return folder


def cache_hook(folder, epochs=2.0, **options):
    size = int(epochs * EPOCH_BYTES) + OVERHEAD if epochs else 0
    return {'type': 'mmadapt.FrameCacheHook', 'cache_dir': str(folder), 'max_size': size, **options}


def describe(inputs, sample):
    """Everything about a sample, types included, in a form that compares with ==."""
    meta = {key: repr(value) for key, value in sorted(sample.metainfo.items())}
    pixels = hashlib.sha1(inputs.numpy().tobytes()).hexdigest()
    return pixels, str(inputs.dtype), tuple(inputs.shape), sample.gt_label.tolist(), meta


class Witness(BaseModel):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.seen = {'loss': [], 'predict': []}
        self.pixels = {'loss': [], 'predict': []}

    def forward(self, inputs, data_samples, mode):
        self.seen[mode].extend(map(describe, inputs, data_samples))
        self.pixels[mode].extend(one.clone() for one in inputs)
        if mode == 'predict':
            return data_samples
        # The draw shows whether loading has disturbed the model's generator.
        target = torch.stack([one.float().mean() for one in inputs]).mean() + torch.rand(())
        return dict(loss=(self.weight - target) ** 2)


class Count(BaseMetric):
    default_prefix = 'test'

    def process(self, data_batch, data_samples):
        self.results.extend([1] * len(data_samples))

    def compute_metrics(self, results):
        return dict(count=len(results))


def loader(dataset, workers=0, **options):
    return {
        'dataset': dataset,
        'batch_size': 2,
        'num_workers': workers,
        'sampler': dict(type='DefaultSampler', shuffle=True),
        **options,
    }


def leave_out_slow_logging(patch):
    """Describing the machine and timing the formats take longer than these runs do."""
    patch(mmengine.runner.runner, 'collect_env', dict)
    patch(hook, 'time_formats', lambda *args: Timings([], ['it was left out']))


def build(work_dir, dataset, hooks, *, epochs=4, seed=1, val=None, loading=None, **options):
    if val:
        options.update(
            val_dataloader=loader(val, sampler=dict(type='DefaultSampler', shuffle=False)),
            val_cfg={},
            val_evaluator=dict(type=f'{__name__}.Count'),
        )
    settings = dict(
        train_dataloader=loader(dataset, **(loading or {})),
        train_cfg=dict(by_epoch=True, max_epochs=epochs),
        optim_wrapper=dict(optimizer=dict(type='SGD', lr=0.01)),
        default_hooks=dict(checkpoint=None),
        randomness=dict(seed=seed),
        default_scope='mmaction',
        experiment_name=os.urandom(6).hex(),
    )
    settings.update(options, model=dict(type=f'{__name__}.Witness'), work_dir=str(work_dir))
    if settings.pop('from_config', False):
        return Runner.from_cfg(Config(dict(settings, custom_hooks=hooks)))
    return Runner(custom_hooks=hooks, **settings)


def train(*args, **options):
    runner = build(*args, **options)
    try:
        runner.train()
    finally:
        # Left to the garbage collector, each persistent worker takes five seconds to stop.
        if workers := runner.train_loop.dataloader._iterator:
            workers._shutdown_workers()
        stop_train_workers(runner)
    return runner


def seen(runner, mode='loss'):
    return getattr(runner.model, 'module', runner.model).seen[mode]


def is_nearest(lossy, exact):
    """Whether each lossy image is more like its own exact one than like any other."""
    ours, theirs = (torch.stack(list(images)).flatten(1).float() for images in (lossy, exact))
    distances = torch.cdist(ours, theirs)
    return bool((distances.diagonal() == distances.min(dim=1).values).all())


def counts(runner, mode='train'):
    loop = runner.train_loop if mode == 'train' else runner.val_loop
    return loop.dataloader.dataset.cache.counters.totals()


def log_of(runner):
    return Path(runner.logger.log_file).read_text()


def records(folder, view='[tp]*'):
    return sorted(Path(folder).glob(f'mmadapt-frames/{view}-*/*/*.safetensors'))


def disk_usage(folder):
    """The larger of what `du` and `du --apparent-size` would say."""
    total = 0
    for parent, folders, files in os.walk(folder):
        for name in folders + files:
            stat = os.lstat(os.path.join(parent, name))
            total += max(stat.st_size, stat.st_blocks * 512)
    return total


class AfterEachIteration(Hook):
    keeps_state_on_resume = False

    def __init__(self, action):
        self.action = action

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        self.action(runner)


class Stop(Exception):
    pass


def stop_at(iteration):
    """A hook that ends the run as a crash would."""

    def stop(runner):
        if runner.iter == iteration:
            raise Stop

    return AfterEachIteration(stop)
