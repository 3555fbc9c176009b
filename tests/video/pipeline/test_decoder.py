"""Whatever the file, a frame is what stock mmaction2 would have got from decord."""

import av
import numpy as np
import pytest

from mmadapt._video.pipeline import clip_builder, decoder
from mmadapt._video.pipeline.decoder import DecordVideo, FastVideo, decord_reader, open_video
from tests.video.harness import (
    DECODE,
    FIXED,
    OPEN,
    PACK,
    cache_hook,
    counts,
    seen,
    train,
    video_dataset,
    write_clip,
    write_list,
)


def x264(params):
    return dict(options={'x264-params': params})


# Each file, and the readers that may serve it. None is decord, asked as mmaction2 asks.
ANY = (FastVideo, DecordVideo)
KINDS = {
    'plain.mp4': ({}, FastVideo),
    'variable-rate.mp4': (dict(variable_rate=True), FastVideo),
    'no-b-frames.mp4': (x264('bframes=0'), FastVideo),
    'one-frame.mp4': (dict(frames=1), FastVideo),
    'bt709.mp4': (dict(tags=dict(colorspace=1, color_range=1)), ANY),
    'full-range.mp4': (dict(pix_fmt='yuvj420p'), ANY),
    'uneven-width.mp4': (dict(size=(70, 46)), ANY),
    'interlaced.mp4': (x264('interlaced=1'), ANY),
    'ten-bit.mp4': (dict(pix_fmt='yuv420p10le'), DecordVideo),
    'rotated.mp4': (dict(rotate=True, size=(96, 64)), DecordVideo),
    'h264.mkv': ({}, DecordVideo),
    'vp9.webm': (dict(codec='libvpx-vp9', options={'cpu-used': '8'}), DecordVideo),
    'mpeg4.avi': (dict(codec='mpeg4'), DecordVideo),
    'edit-list.mp4': (dict(first_pts=-7), type(None)),
    'open-gop.mp4': (x264('open-gop=1:scenecut=0:b-adapt=0:bframes=4'), type(None)),
    'intra-refresh.mp4': (x264('intra-refresh=1'), type(None)),
    'b-frames.avi': (dict(codec='mpeg4', options={'bf': '2'}), type(None)),
    'h264.avi': ({}, type(None)),
}


@pytest.fixture(scope='module')
def odd_clips(tmp_path_factory):
    folder = tmp_path_factory.mktemp('odd')
    for name, (how, _) in KINDS.items():
        write_clip(folder / name, **how)
    return write_list(folder, KINDS)


@pytest.mark.parametrize('name', KINDS)
def test_a_shared_decode_gives_decords_answer_to_any_request(name, odd_clips):
    data = (odd_clips / name).read_bytes()
    video = open_video(data, 1)
    assert isinstance(video, KINDS[name][1])
    if video is None:
        return
    reader = decord_reader(data, 1)
    assert (video.total_frames, video.avg_fps) == (len(reader), reader.get_avg_fps())
    requests = np.random.RandomState(0).randint(len(reader), size=(6, 3))
    for wanted in (requests, requests[:1]):
        frames = dict(video.frames(sorted(set(wanted.ravel().tolist()))))
        for request in wanted:
            expected = decord_reader(data, 1).get_batch(request).asnumpy()
            assert np.array_equal([frames[index] for index in request], expected)
            assert video.shape == expected[0].shape


def test_odd_files_equal_stock_with_random_transforms_off(odd_clips, tmp_path):
    dataset = video_dataset(odd_clips, FIXED)
    stock, cached = (
        train(tmp_path, dataset, hooks, epochs=2) for hooks in ([], [cache_hook(tmp_path, 20)])
    )
    assert seen(cached) == seen(stock)


def test_odd_files_are_the_same_for_any_budget(odd_clips, tmp_path):
    bare, cached = (
        train(tmp_path, video_dataset(odd_clips), [cache_hook(tmp_path, size)]) for size in (0, 20)
    )
    assert seen(cached) == seen(bare)
    unshared = sum(kind is type(None) for _, kind in KINDS.values())
    assert counts(cached)['decodes'] == len(KINDS) + 3 * unshared


def test_pixels_that_differ_from_decords_are_never_used(clips, monkeypatch):
    """Emulates an FFmpeg build that rounds its colour conversion differently."""
    frames = FastVideo.frames
    monkeypatch.setattr(decoder, '_same_pixels', {})
    monkeypatch.setattr(
        FastVideo, 'frames', lambda *args: ((at, image ^ 1) for at, image in frames(*args))
    )
    assert isinstance(open_video((clips / '0.mp4').read_bytes(), 1), DecordVideo)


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
def test_an_unreadable_video_gives_an_error_that_names_the_file(spoil, own_clips, tmp_path):
    spoil(own_clips / '7.mp4')
    with pytest.raises(ValueError, match=r'video .*clips/7\.mp4'):
        train(tmp_path, video_dataset(own_clips), [cache_hook(tmp_path)])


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
