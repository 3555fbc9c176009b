"""Whatever the file, frame n is the n-th of sequential decoding, and stock's where that is."""

import itertools
import sys
from types import SimpleNamespace

import av
import decord
import numpy as np
import pytest

from mmadapt._video.pipeline import backends, clip_builder, decoder
from mmadapt._video.pipeline.backends import Decord, LibraryVideo, open_video
from mmadapt._video.pipeline.decoder import FastVideo
from mmadapt._video.pipeline.source import Source
from mmadapt._video.storage.yuv import Box, YuvStack
from tests.video.harness import (
    DECODE,
    FIXED,
    FORMATS,
    NATIVE,
    OPEN,
    PACK,
    SAMPLE,
    cache_hook,
    counts,
    cut_clip,
    is_nearest,
    log_of,
    seen,
    train,
    video_dataset,
    write_clip,
    write_list,
)


def x264(params):
    return dict(options={'x264-params': params})


def x265(params, **how):
    params += ':log-level=none:pools=none:frame-threads=1'
    return dict(codec='libx265', options={'x265-params': params}, size=(64, 64), **how)


# The files on which decord's seeking is right, and the others.
PLAIN = {
    'plain.mp4': {},
    'variable-rate.mp4': dict(variable_rate=True),
    'no-b-frames.mp4': x264('bframes=0'),
    'one-frame.mp4': dict(frames=1),
    'bt709.mp4': dict(tags=dict(colorspace=1, color_range=1)),
    'full-range.mp4': dict(pix_fmt='yuvj420p'),
    'uneven-width.mp4': dict(size=(70, 46)),
    'interlaced.mp4': x264('interlaced=1'),
    'ten-bit.mp4': dict(pix_fmt='yuv420p10le'),
    'rotated.mp4': dict(rotate=True, size=(96, 64)),
    'h264.mkv': {},
    'vp9.webm': dict(codec='libvpx-vp9', options={'cpu-used': '8'}),
    'mpeg4.avi': dict(codec='mpeg4'),
    'mjpeg.avi': dict(codec='mjpeg', pix_fmt='yuvj420p'),
    'closed-hevc.mp4': x265('open-gop=0'),
    'two-streams.mp4': dict(second_stream=(96, 64)),
}
TRICKY = {
    'edit-list.mp4': dict(first_pts=-7),
    'open-gop.mp4': x264('open-gop=1:scenecut=0:b-adapt=0:bframes=4'),
    'intra-refresh.mp4': x264('intra-refresh=1'),
    'b-frames.avi': dict(codec='mpeg4', options={'bf': '2'}),
    'h264.avi': {},
    'hevc.mp4': x265('b-adapt=0:bframes=4:scenecut=0'),
    'layered-hevc.mp4': x265('b-adapt=0:bframes=4:temporal-layers=2'),
    'ten-bit-hevc.mp4': x265('b-adapt=0:bframes=4', pix_fmt='yuv420p10le'),
}
CUT = {'cut-open-gop.mp4': 'open-gop.mp4', 'cut-hevc.mp4': 'hevc.mp4'}
KINDS = [*PLAIN, *TRICKY, *CUT]


@pytest.fixture(scope='module')
def odd_clips(tmp_path_factory):
    folder = tmp_path_factory.mktemp('odd')
    for name, how in {**PLAIN, **TRICKY}.items():
        write_clip(folder / name, **how)
    for name, whole in CUT.items():
        cut_clip(folder / whole, folder / name, keyframe=1)
    return folder


def opened(path):
    return open_video(Source(path, SimpleNamespace(io_backend='disk', kwargs={})), Decord())


def in_sequence(path):
    """decord's pixels, read from the start, of as many frames as FFmpeg finds."""
    with av.open(str(path)) as container:
        length = sum(1 for _ in container.decode(video=0))
    reader = decord.VideoReader(str(path), num_threads=1)
    return np.array([reader.next().asnumpy() for _ in range(length)])


@pytest.mark.parametrize('name', KINDS)
def test_any_request_gets_the_frames_of_sequential_decoding(name, odd_clips):
    path = odd_clips / name
    video, truth = opened(path), in_sequence(path)
    assert (video.total_frames, *video.shape) == truth.shape
    assert video.avg_fps == decord.VideoReader(str(path)).get_avg_fps()
    assert video.stock_may_differ == (name not in PLAIN)
    several = np.random.RandomState(0).randint(len(truth), size=(6, 3)).tolist()
    singles = [[index] for index in range(len(truth)) if isinstance(video, FastVideo)]
    for request in [*several, list(itertools.chain(*several)), *singles]:
        frames = dict(video.frames(sorted(set(request))))
        assert np.array_equal([frames[index] for index in request], truth[request])
    for request in several if name in PLAIN else ():
        stock = decord.VideoReader(str(path), num_threads=1).get_batch(request)
        assert np.array_equal(stock.asnumpy(), truth[request])


@pytest.mark.parametrize('name', ['open-gop.mp4', 'hevc.mp4', 'edit-list.mp4'])
def test_a_late_frame_is_reached_by_seeking(name, odd_clips):
    index = opened(odd_clips / name).index
    (run,) = index.runs(index.shown[-1:])
    assert run.start >= 24


@pytest.mark.parametrize(
    'name', ['plain.mp4', 'bt709.mp4', 'full-range.mp4', 'uneven-width.mp4', 'rotated.mp4']
)
def test_a_crop_in_yuv_converts_to_the_crop_of_the_frame(name, odd_clips):
    video, truth = opened(odd_clips / name), in_sequence(odd_clips / name)
    assert video.exact_pictures
    pictures = [picture for _, picture in video.pictures([3, 20])]
    generator = np.random.default_rng(0)
    for _ in range(50):
        (top, bottom), (left, right) = (
            sorted(generator.choice(length + 1, 2, replace=False).tolist())
            for length in video.shape[:2]
        )
        stack = YuvStack.of(pictures, Box(top, left, bottom - top, right - left))
        assert np.array_equal(stack.rgb(), truth[[3, 20], top:bottom, left:right])


def test_crops_stay_rgb_where_conversion_blends_neighbours(clips, monkeypatch):
    """Emulates an FFmpeg build that interpolates the colour planes."""

    def convert(frame, format):
        image = frame.to_ndarray(format=format)
        return av.VideoFrame.from_ndarray(image // 2 + np.roll(image, 1, axis=1) // 2, format)

    video = opened(clips / '0.mp4')
    monkeypatch.setattr(decoder, '_crops_exactly', {})
    for module in ('pipeline.decoder', 'storage.yuv'):
        monkeypatch.setattr(f'mmadapt._video.{module}.convert', convert)
    assert not video.exact_pictures


WHOLE = [OPEN, dict(SAMPLE, test_mode=True), DECODE, *PACK]


@pytest.mark.parametrize('pipeline', [FIXED, WHOLE], ids=['rgb', 'yuv'])
@pytest.mark.parametrize('match_decord', [False, True])
def test_odd_files_equal_stock_with_random_transforms_off(
    pipeline, match_decord, odd_clips, tmp_path
):
    names = [*PLAIN, *TRICKY] if match_decord else PLAIN
    dataset = video_dataset(write_list(odd_clips, names), pipeline)
    hook = cache_hook(tmp_path, 100, match_decord=match_decord)
    stock, cached = (train(tmp_path, dataset, hooks, epochs=2) for hooks in ([], [hook]))
    assert seen(cached) == seen(stock)
    assert counts(cached)['hits'] == len(PLAIN)
    assert ('8 of 24 samples gain nothing' in log_of(cached)) == match_decord
    assert 'can return other frames' not in log_of(cached)


# Bounds on a sample's mean absolute difference from the exact one, where it comes from a proxy.
# They are about a tenth above the most measured, since the clips vary with each encoding.
USUAL_PROXY_ERROR = 5
PROXY_ERRORS = {
    'one-frame.mp4': 2,
    'ten-bit.mp4': 6.5,  # It goes through RGB, and its colour is halved a second time.
    # These are resized in YUV, with half the colour, which no quality makes up for.
    'two-streams.mp4': 7.5,
    'uneven-width.mp4': 8,
    'ten-bit-hevc.mp4': 8.5,
    'rotated.mp4': 9,
    'closed-hevc.mp4': 9.5,
    'hevc.mp4': 9.5,
    'cut-hevc.mp4': 10,
    'layered-hevc.mp4': 11.5,  # It reaches 10.9, so one bound of 10 for all files cannot hold.
}


@pytest.mark.parametrize('format', FORMATS)
def test_every_odd_file_is_decoded_once(format, odd_clips, tmp_path):
    dataset = video_dataset(write_list(odd_clips, KINDS), NATIVE)
    # Runs that begin in the same second in one work_dir would write to the same log.
    bare, cached = (
        train(tmp_path / str(size), dataset, [cache_hook(tmp_path, size, format=format)], epochs=3)
        for size in (0, 30)
    )
    assert counts(cached)['decodes'] == len(KINDS)
    assert log_of(cached).count('10 of 26 videos are of a kind on which decord can return') == 1
    if format != 'proxy':
        assert seen(cached) == seen(bare)
        return
    assert [one[1:] for one in seen(cached)] == [one[1:] for one in seen(bare)]
    lossy, exact = cached.model.pixels['loss'], bare.model.pixels['loss']
    assert is_nearest(lossy, exact)
    for ours, theirs, (*_, (label,), _) in zip(lossy, exact, seen(bare)):
        name = KINDS[label]
        bound = PROXY_ERRORS.get(name, USUAL_PROXY_ERROR)
        assert (ours.float() - theirs.float()).abs().mean() < bound, name


@pytest.mark.parametrize('library', ['PyAV', 'OpenCV'])
@pytest.mark.parametrize('steps', [FIXED[3:], PACK], ids=['rgb', 'yuv'])
def test_other_decoders_pipelines_equal_stock(library, steps, odd_clips, tmp_path):
    names = ['plain.mp4', 'bt709.mp4', 'rotated.mp4', 'ten-bit.mp4', 'mpeg4.avi', 'two-streams.mp4']
    pipeline = [dict(type=f'{library}Init'), FIXED[1], dict(type=f'{library}Decode'), *steps]
    dataset = video_dataset(write_list(odd_clips, names), pipeline)
    stock, cached = (
        train(tmp_path, dataset, hooks, epochs=2) for hooks in ([], [cache_hook(tmp_path, 50)])
    )
    assert seen(cached) == seen(stock)
    assert counts(cached)['hits'] == len(names)


def test_it_works_where_decord_cannot_be_installed(own_clips, truth, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, 'decord', None)
    monkeypatch.setattr(backends, '_same_pixels', {})
    runner = train(tmp_path, video_dataset(own_clips), [cache_hook(tmp_path)])
    assert [one[:4] for one in seen(runner)] == [one[:4] for one in truth]
    (own_clips / '7.mp4').write_bytes(b'not a video')
    with pytest.raises(ValueError, match=r'video .*clips/7\.mp4: InvalidDataError'):
        train(tmp_path, video_dataset(own_clips), [cache_hook(tmp_path)])


def test_pixels_that_differ_from_decords_are_never_used(clips, monkeypatch):
    """Emulates an FFmpeg build that rounds its colour conversion differently."""
    frames = FastVideo.frames
    monkeypatch.setattr(backends, '_same_pixels', {})
    monkeypatch.setattr(
        FastVideo, 'frames', lambda *args: ((at, image ^ 1) for at, image in frames(*args))
    )
    assert isinstance(opened(clips / '0.mp4'), LibraryVideo)


def test_a_video_too_large_to_keep_is_decoded_again_after_counting(odd_clips, monkeypatch):
    monkeypatch.setattr(decoder, '_MAX_KEPT_PIXELS', 10_000)
    path = odd_clips / 'b-frames.avi'
    frames = [image for _, image in opened(path).frames([1, 17, 39])]
    assert np.array_equal(frames, in_sequence(path)[[1, 17, 39]])


def test_a_long_video_with_nowhere_to_seek_is_left_to_stock(odd_clips, tmp_path, monkeypatch):
    monkeypatch.setattr(decoder, '_MAX_DETOUR_FRAMES', 20)
    dataset = video_dataset(write_list(odd_clips, ['h264.avi', 'plain.mp4']))
    log = log_of(train(tmp_path, dataset, [cache_hook(tmp_path)]))
    assert f'1 of 2 samples gain nothing from the frame cache. For example, {odd_clips}/h264' in log


def test_a_window_ends_before_its_frames_fill_the_memory(clips, truth, tmp_path, monkeypatch):
    monkeypatch.setattr(clip_builder, 'MAX_HELD_BYTES', 8 * 40 * 53 * 3)
    runner = train(tmp_path, video_dataset(clips), [cache_hook(tmp_path, 20)])
    assert seen(runner) == truth
    assert 12 < counts(runner)['decodes'] <= 24


def _audio_only(path):
    with av.open(str(path), 'w') as container:
        stream = container.add_stream('aac', rate=8000)
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 4096), np.float32), 'fltp', 'mono')
        frame.sample_rate = 8000
        container.mux(stream.encode(frame))
        container.mux(stream.encode())


@pytest.mark.parametrize(
    'spoil',
    [
        pytest.param(lambda path: path.write_bytes(b''), id='empty'),
        pytest.param(lambda path: path.write_bytes(path.read_bytes()[:3000]), id='truncated'),
        pytest.param(_audio_only, id='audio-only'),
        pytest.param(lambda path: path.unlink(), id='missing'),
    ],
)
@pytest.mark.parametrize('format', ['raw', 'proxy'])
def test_an_unreadable_video_gives_an_error_that_names_the_file(format, spoil, own_clips, tmp_path):
    spoil(own_clips / '7.mp4')
    with pytest.raises(ValueError, match=r'video .*clips/7\.mp4'):
        train(tmp_path, video_dataset(own_clips), [cache_hook(tmp_path, 9, format=format)])


def test_damage_inside_a_video_gives_what_stock_gives(tmp_path):
    path = write_clip(tmp_path / 'damaged.mp4')
    with av.open(str(path)) as container:
        packet = list(container.demux(video=0))[13]
    data = bytearray(path.read_bytes())
    data[packet.pos + 12 : packet.pos + packet.size] = b'\xaa' * (packet.size - 12)
    path.write_bytes(data)
    every_frame = dict(type='SampleFrames', clip_len=40, test_mode=True)
    dataset = video_dataset(write_list(tmp_path, [path.name]), [OPEN, every_frame, DECODE, *PACK])

    def outcome(hooks):
        try:
            return seen(train(tmp_path, dataset, hooks, epochs=2))
        except Exception:
            return 'error'

    assert outcome([cache_hook(tmp_path, 20)]) == outcome([])
