"""Video in and out. Each test makes its own clips, and OpenCV, a separate build of FFmpeg, reads what is written."""

import json
import shutil
import socket
import ssl
import struct
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from fractions import Fraction
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import takewhile
from types import SimpleNamespace

import av
import cv2
import numpy as np
import pytest

from detector import UserError
from detector.engine.predictor import Predictor
from detector.engine.sources import find_sources
from detector.engine.video import open_video
from detector.report.video import Frame, writing_video
from tests.helpers import ROOT, put
from tests.test_outputs import files_of_at_most

WEIGHTS = ROOT / "tests/fixtures/format-1/run/best.pt"
COLOURS = np.array([[(200, 30, 30), (30, 200, 30)], [(30, 30, 200), (200, 200, 30)]], np.uint8)
SLOWING = [*range(0, 400, 40), *range(400, 4400, 400)]  # milliseconds
CODECS = {"webm": "libvpx", "mpg": "mpeg2video", "wmv": "wmv2", "avi": "mpeg4", "mjpeg": "mjpeg"}


def quarters(width=64, height=48):
    return cv2.resize(COLOURS, (width, height), interpolation=cv2.INTER_NEAREST)


def corners(image):
    return image[[[4], [-5]], [4, -5]].astype(int)


def noise(count=40):
    return list(np.random.default_rng(0).integers(256, size=(count, 48, 64, 3), dtype=np.uint8))


def make(path, images=None, times=None, codec=None, pixels="yuv420p", sound=0, adjust=None, **opening):
    """`times` are in milliseconds, and `sound` is in seconds."""
    images = [quarters()] * (len(times) if times else 10) if images is None else images
    with av.open(path, "w", **opening) as container:
        stream = container.add_stream(codec or CODECS.get(path.suffix[1:], "libx264"), 25)
        stream.cctx.height, stream.cctx.width = images[0].shape[:2]
        stream.cctx.pix_fmt, stream.cctx.gop_size = pixels, 10
        if times:
            stream.cctx.time_base, stream.cctx.max_b_frames = Fraction(1, 1000), 0
        if adjust:
            adjust(stream)
        if sound:
            add_sound(container, sound)
        for image, time in zip(images, times or range(0, 40 * len(images), 40), strict=True):
            frame = av.VideoFrame.from_ndarray(image, "rgba" if image.shape[2] == 4 else "rgb24")
            frame.pts, frame.time_base = time, Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


def add_sound(container, seconds):
    stream = container.add_stream("aac", 8000, layout="mono")
    silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * seconds), np.float32), "fltp", "mono")
    silence.sample_rate, silence.pts = 8000, 0
    container.mux(stream.encode(silence) + stream.encode(None))


def read(place):
    return list(open_video(find_sources([place])[0]))


def play(path):
    """Images and their milliseconds, by OpenCV."""
    capture, images, times = cv2.VideoCapture(str(path)), [], []
    while (image := capture.read()[1]) is not None:
        images.append(image[..., ::-1])
        times.append(round(capture.get(cv2.CAP_PROP_POS_MSEC)))
    return images, times


def save(path, frames):
    with writing_video(path) as write:
        for frame in frames:
            write(frame, np.copy)
    return path


@pytest.fixture
def predict(cli, tmp_path):
    def call(*sources):
        outputs = ["--out", tmp_path / "out", "--json", tmp_path / "r.json"]
        code, text = cli("predict", "--weights", WEIGHTS, "--imgsz", 32, "--conf", 1e-6, *outputs, *sources)
        return code, text, json.loads((tmp_path / "r.json").read_text())

    return call


@pytest.mark.parametrize("suffix", "mp4 mov 3gp mkv webm avi flv ts MTS m2ts mpg wmv h264 mjpeg".split())  # noqa: SIM905
def test_the_usual_files_are_found_and_read(tmp_path, suffix):
    make(tmp_path / f"clip.{suffix}", pixels="yuvj420p" if suffix == "mjpeg" else "yuv420p")
    frames = read(tmp_path)
    assert [frame.time for frame in frames] == pytest.approx(np.arange(10) / 25)
    np.testing.assert_allclose(corners(frames[-1].image), COLOURS, atol=8)


def test_b_frames_in_avi_keep_their_times(tmp_path):
    path = make(tmp_path / "clip.avi", [quarters()] * 30, codec="libx264")
    assert [frame.time for frame in read(path)] == pytest.approx(np.arange(30) / 25)


@pytest.mark.parametrize("suffix", ["mkv", "mp4", "flv", "ts", "webm"])
def test_a_variable_rate_is_kept(predict, tmp_path, suffix):
    code, _, entries = predict(make(tmp_path / f"clip.{suffix}", times=[time + 2000 for time in SLOWING]))
    assert code == 0 and play(tmp_path / "out/clip.mp4")[1] == SLOWING
    assert {(entry["image"], entry["frame"]) for entry in entries} == {(f"clip.{suffix}", n) for n in range(20)}


@pytest.mark.parametrize("suffix", ["mp4", "mov"])
def test_the_output_is_for_browsers(tmp_path, suffix):
    path = save(tmp_path / f"a.{suffix}", [Frame(quarters(), 0, 0.04), Frame(quarters(), 0.04, 3)])
    with av.open(path) as container:
        codec = container.streams.video[0].cctx
        assert (codec.name, codec.pix_fmt, container.duration) == ("h264", "yuv420p", 3_040_000)
    assert path.read_bytes().index(b"moov") < path.read_bytes().index(b"mdat")
    np.testing.assert_allclose(corners(play(path)[0][0]), COLOURS, atol=8)


def test_names_change_only_for_containers_that_browsers_refuse(predict, tmp_path):
    (tmp_path / "in").mkdir()
    for count, name in enumerate(["a.avi", "a.mp4", "b.MOV", "c 图%d.mkv"], 1):
        make(tmp_path / "in" / name, [quarters()] * count)
    assert predict(tmp_path / "in")[0] == 0
    written = {path.name: len(read(path)) for path in (tmp_path / "out").iterdir()}
    assert written == {"a-2.mp4": 1, "a.mp4": 2, "b.MOV": 3, "c 图%d.mp4": 4}


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_a_phones_video_is_stood_upright(tmp_path, turns, mirrored):
    path = make(tmp_path / "a.mp4", adjust=lambda stream: stream.set_display_rotation(90 * turns, hflip=mirrored))
    expected = np.rot90(quarters(), turns)[:, :: -1 if mirrored else 1]
    for image in (read(path)[-1].image, play(save(tmp_path / "b.mp4", read(path)))[0][-1]):
        assert image.shape == expected.shape
        np.testing.assert_allclose(corners(image), corners(expected), atol=10)


@pytest.mark.parametrize("pixels", ["yuv420p10le", "yuv444p", "gray", "bgra"])
def test_odd_sizes_and_other_pixel_formats(tmp_path, pixels):
    frames = read(make(tmp_path / "a.mkv", [quarters(63, 47)], codec="ffv1", pixels=pixels))
    expected = cv2.cvtColor(COLOURS, cv2.COLOR_RGB2GRAY)[..., None].repeat(3, 2) if pixels == "gray" else COLOURS
    (written,), _ = play(save(tmp_path / "b.mp4", frames))
    assert (frames[0].image.shape, written.shape) == ((47, 63, 3), (48, 64, 3))
    np.testing.assert_allclose([corners(frames[0].image), corners(written)], [expected] * 2, atol=8)


@pytest.mark.parametrize(("matrix", "levels", "expected"), [(1, 1, (227, 67, 52)), (6, 2, (201, 59, 61))])
def test_colour_tags_of_interlaced_video_are_followed(tmp_path, matrix, levels, expected):
    """The expected colours are Y, Cb, Cr = 102, 105, 199 by the equations of limited BT.709 and full BT.601."""
    planes = np.repeat(np.array([102] * 4 + [105, 199], np.uint8), 32 * 24).reshape(72, 64)
    with av.open(tmp_path / "a.mts", "w") as container:
        stream = container.add_stream("libx264", 25, {"flags": "+ildct"}, width=64, height=48)
        stream.cctx.colorspace, stream.cctx.color_range = matrix, levels
        for _ in range(5):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(planes, "yuv420p")))
        container.mux(stream.encode(None))
    np.testing.assert_allclose(read(tmp_path / "a.mts")[0].image[9, 9], expected, atol=4)


@pytest.mark.parametrize(("degrees", "expected"), [(0, Fraction(4, 3)), (90, Fraction(3, 4))])
def test_pixels_that_are_not_square_keep_their_shape(tmp_path, degrees, expected):
    def adjust(stream):
        stream.cctx.sample_aspect_ratio = Fraction(4, 3)
        stream.set_display_rotation(degrees)

    with av.open(save(tmp_path / "b.mp4", read(make(tmp_path / "a.mp4", adjust=adjust)))) as container:
        assert container.streams.video[0].sample_aspect_ratio == expected


def test_joined_recordings_change_size_and_restart_their_clock(tmp_path):
    parts = [make(tmp_path / "part.ts", [quarters(*size)] * 10).read_bytes() for size in [(64, 48), (32, 48)]]
    frames = read(put(tmp_path / "a.ts", b"".join(parts)))
    assert [frame.image.shape[1] for frame in frames] == [64] * 10 + [32] * 10
    images, times = play(save(tmp_path / "b.mp4", frames))
    assert times == list(range(0, 800, 40))
    np.testing.assert_allclose(corners(images[-1][:, 16:48]), COLOURS, atol=10)


@pytest.mark.parametrize("codec", ["libx264", "mpeg2video"])
def test_a_recording_may_begin_between_key_frames(tmp_path, codec):
    data = make(tmp_path / "a.ts", noise(), codec=codec).read_bytes()
    assert 28 <= len(read(put(tmp_path / "b.ts", data[len(data) // 188 // 8 * 188 :]))) < 40


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "flv", "ts"])
def test_sound_may_outlast_the_picture(tmp_path, suffix):
    assert len(read(make(tmp_path / f"a.{suffix}", times=SLOWING, sound=7))) == 20


def test_a_trimmed_video_is_whole(tmp_path):
    assert len(read(make(tmp_path / "a.mp4", times=list(range(-200, 400, 40))))) == 10


def test_a_title_need_not_be_utf8(tmp_path):
    path = make(tmp_path / "a.avi", adjust=lambda stream: stream.container.metadata.update(title="cafe"))
    assert len(read(put(path, path.read_bytes().replace(b"cafe", b"caf\xe9")))) == 10


@pytest.mark.parametrize("cover", [False, True])
def test_sound_and_cover_art_are_not_video(tmp_path, cover):
    with av.open(tmp_path / "a.mp4", "w") as container:
        if cover:
            stream = container.add_stream("mjpeg", width=64, height=48, pix_fmt="yuvj420p")
            stream.disposition = av.stream.Disposition.attached_pic
        add_sound(container, 1)
        if cover:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(quarters(), "rgb24")) + stream.encode(None))
    with pytest.raises(UserError, match="holds no video"):
        read(tmp_path / "a.mp4")


@pytest.mark.parametrize("harm", ["cut", "overwritten"])
@pytest.mark.parametrize("suffix", ["mp4", "mkv", "webm", "avi", "flv", "ts"])
def test_damage_is_reported_and_the_rest_is_kept(predict, tmp_path, suffix, harm):
    options = {"movflags": "+faststart"} if suffix == "mp4" else {}
    path = make(tmp_path / f"a.{suffix}", noise(), container_options=options)
    data = path.read_bytes()
    assert len(read(path)) == 40
    middle = len(data) // 2
    put(path, data[:middle] + (b"" if harm == "cut" else bytes(middle // 2) + data[middle + middle // 2 :]))
    code, text, entries = predict(path)
    assert code == 2 and f"a.{suffix}: the video" in text
    assert 10 < len(play(tmp_path / "out/a.mp4")[0]) == len({entry["frame"] for entry in entries}) < 40


def test_damage_to_windows_media_is_reported(tmp_path):
    path = make(tmp_path / "a.wmv", [np.tile(image, (4, 4, 1)) for image in noise(150)], sound=6)
    data = path.read_bytes()
    assert len(read(path)) == 150
    half = len(data) // 2
    for harmed in (data[:half], data[: half // 2] + bytes(half) + data[half // 2 + half :]):
        with pytest.raises(UserError, match="the video"):
            read(put(path, harmed))


def test_transparency_beside_the_frames_is_not_damage(tmp_path):
    images = np.random.default_rng(0).integers(256, size=(20, 48, 64, 4), dtype=np.uint8)
    path = make(
        tmp_path / "a.webm", images, SLOWING, "libvpx-vp9", "yuva420p", adjust=lambda s: s.cctx.options.update(crf="4")
    )
    assert len(read(path)) == 20


@pytest.mark.parametrize("content", [b"", b"not a video"])
def test_an_unreadable_file_leaves_no_output(predict, tmp_path, content):
    code, text, _ = predict(put(tmp_path / "a.mp4", content))
    assert code == 2 and "not a readable video" in text and not list(tmp_path.glob("out/*"))


@pytest.mark.parametrize("suffix", ["mp4", "ts", "webm"])
def test_huge_frames_are_refused(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr("detector.engine.video.MAX_PIXELS", 3000)
    with pytest.raises(UserError, match="limit of 3,000 pixels"):
        read(make(tmp_path / f"a.{suffix}"))


def test_frames_that_grow_huge_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("detector.engine.video.MAX_PIXELS", 20_000)
    parts = [make(tmp_path / "part.ts", [quarters(side, side)] * 200).read_bytes() for side in (32, 160)]
    with pytest.raises(UserError, match="limit of 20,000 pixels"):
        read(put(tmp_path / "a.ts", b"".join(parts)))


@pytest.mark.parametrize("frames", [0, 5])
def test_the_output_plays_after_ctrl_c(predict, tmp_path, monkeypatch, frames):
    calls, detect = [], Predictor.detect

    def interrupting(self, *images):
        if len(calls) == frames:
            raise KeyboardInterrupt
        calls.append(1)
        return detect(self, *images)

    monkeypatch.setattr(Predictor, "detect", interrupting)
    code, _, entries = predict(make(tmp_path / "clip.mp4"))
    assert code == 130 and {entry["frame"] for entry in entries} == set(range(frames))
    assert [play(path)[1] for path in tmp_path.glob("out/*")] == ([[0, 40, 80, 120, 160]] if frames else [])


@pytest.mark.parametrize(("suffix", "count"), [("mp4", 200), ("mov", 10)])
def test_a_video_is_whole_or_absent(tmp_path, suffix, count):
    frames = [Frame(image, index / 10, 0.1) for index, image in enumerate(noise(count))]
    whole = save(tmp_path / f"whole.{suffix}", frames)
    size = whole.stat().st_size
    for room in (0, size // 2, size - 300, size - 1):
        with pytest.raises(UserError, match="disk full"), files_of_at_most(room):
            save(tmp_path / f"cut.{suffix}", frames)
        assert list(tmp_path.iterdir()) == [whole]


def test_a_cameras_frames_are_timed_as_they_come(predict, tmp_path, monkeypatch):
    path, capture = make(tmp_path / "a.mp4", [quarters()] * 3), cv2.VideoCapture
    with monkeypatch.context() as patch:
        patch.setattr(cv2, "VideoCapture", lambda number: capture(str(path)) if number == 7 else capture())
        np.testing.assert_allclose(corners(read(7)[0].image), COLOURS, atol=8)
        patch.setattr("detector.engine.video.time", SimpleNamespace(perf_counter=iter([5, 5.1, 5.5]).__next__))
        code, text, _ = predict(7, 8)
    assert code == 2 and "8: no such camera" in text and play(tmp_path / "out/camera-7.mp4")[1] == [0, 100, 500]


def test_still_images_do_not_load_pyav():
    script = "import sys, detector.tools.predict; assert 'av' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


@contextmanager
def serving(folder, tls=None):
    """A web server on loopback. With `?stall` or `?drop` it does so half way through a file."""
    requests, finished = [], threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            name, _, query = self.path[1:].partition("?")
            if not (folder / name).is_file():
                return self.send_error(404)
            if "locked" in query and self.headers["Authorization"] != "Basic bWU6c2VjcmV0":  # me:secret
                self.send_response(401)
                self.send_header("WWW-Authenticate", 'Basic realm="camera"')
                return self.end_headers()
            data = (folder / name).read_bytes()
            self.send_response(200)
            if "live" not in query:
                self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            with suppress(OSError):
                self.wfile.write(data[: len(data) // 2] if "stall" in query or "drop" in query else data)
            if "stall" in query:
                finished.wait()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield SimpleNamespace(host=f"127.0.0.1:{server.server_port}", requests=requests)
        finally:
            finished.set()
            server.shutdown()


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with serving(tmp_path) as running:
        yield running


def playlist(segment):
    return f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:0.4,\n{segment}\n#EXT-X-ENDLIST\n"


def test_a_url_is_read_and_its_secrets_are_not_shown(predict, server, tmp_path):
    make(tmp_path / "clip.mkv", times=SLOWING)
    urls = [f"http://me:secret@{server.host}/{name}?locked&key=secret" for name in ("clip.mkv", "gone.mkv")]
    code, text, entries = predict(*urls)
    assert code == 2 and "gone.mkv: the stream cannot be opened" in text and "404" in text and "secret" not in text
    assert {entry["image"] for entry in entries} == {"clip.mkv"} and "/clip.mkv?locked&key=secret" in server.requests
    assert {path.name: play(path)[1] for path in tmp_path.glob("out/*")} == {"clip.mp4": SLOWING}


def test_streams_are_named_without_secrets():
    names = {
        "rtsp://me:se@cret@127.0.0.1:554/user=me&password=secret": "stream-127-0-0-1-554",
        "RTSP://127.0.0.1:554/secret": "stream-127-0-0-1-554-2",
        "rtmp://localhost/live/secret.flv": "stream-localhost",
        "rtsp://me:secret/#@localhost/1": "stream",
        "http://localhost/a.mp4?user=me@home&key=secret": "stream-2",
        "https://localhost/secret/my%20clip.mp4?key=secret/b.mp4": "my clip.mp4",
        "http://[::1]/..%2F..%2Fa.mp4": "stream-1",
    }
    assert [source.name for source in find_sources(list(names))] == list(names.values())
    with pytest.raises(UserError, match="cannot start with ftp") as caught:
        find_sources(["ftp://me:secret@localhost/a.mp4"])
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize("suffix", ["ts", "flv", "mkv"])
def test_a_server_need_not_state_the_size(server, tmp_path, suffix):
    make(tmp_path / f"a.{suffix}", noise())
    assert len(read(f"http://{server.host}/a.{suffix}?live")) == 40


@pytest.mark.parametrize("query", ["stall", "stall&live", "drop"])
def test_a_stream_that_stops_is_reported(predict, server, tmp_path, monkeypatch, query):
    monkeypatch.setattr("detector.engine.video.TIMEOUT", 2)
    make(tmp_path / "a.flv", noise(400))
    code, text, _ = predict(f"http://{server.host}/a.flv?{query}&key=secret")
    assert code == 2 and "a.flv: the video" in text and "secret" not in text
    assert 150 < len(play(tmp_path / "out/a.mp4")[0]) < 250


@pytest.mark.parametrize("scheme", ["http", "rtsp", "rtmp"])
def test_a_silent_server_is_given_up_on(monkeypatch, scheme):
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr("detector.engine.video.TIMEOUT", 0.3)
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(UserError, match="cannot be opened"):
        read(f"{scheme}://127.0.0.1:{silent.getsockname()[1]}/live/a")


def answer_rtsp(listener, packets, stalls):
    """Play raw H.264 units to one client, each in an RTP packet within the TCP connection."""
    description = "v=0\r\nm=video 0 RTP/AVP 96\r\na=rtpmap:96 H264/90000\r\na=control:1\r\n"
    with listener.accept()[0] as connection, connection.makefile("rb") as lines, suppress(OSError):
        while request := list(takewhile(bytes.strip, lines)):
            body = description if request[0].startswith(b"DESCRIBE") else ""
            number = next(line for line in request if line.startswith(b"CSeq")).decode()
            headers = f"{number}Session: 1\r\nTransport: RTP/AVP/TCP;interleaved=0-1\r\nContent-Length: {len(body)}"
            connection.sendall(f"RTSP/1.0 200 OK\r\n{headers}\r\n\r\n{body}".encode())
            if request[0].startswith(b"PLAY"):
                for index, (stamp, unit) in enumerate(packets):
                    header = struct.pack(">cBHBBHII", b"$", 0, 12 + len(unit), 0x80, 96, index, stamp, 1)
                    connection.sendall(header + unit)
                if not stalls:
                    connection.shutdown(socket.SHUT_WR)


@pytest.mark.parametrize("stalls", [False, True])
def test_rtsp(predict, tmp_path, monkeypatch, stalls):
    monkeypatch.setattr("detector.engine.video.TIMEOUT", 2)
    with av.open(make(tmp_path / "a.ts", times=list(range(0, 6000, 100)))) as container:
        packets = [(each.pts, unit) for each in container.demux() for unit in bytes(each).split(b"\0\0\1")[1:]]
    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=answer_rtsp, args=[listener, packets, stalls], daemon=True).start()
        port = listener.getsockname()[1]
        code, text, _ = predict(f"rtsp://me:secret@127.0.0.1:{port}/secret")
    assert code == (2 if stalls else 0) and "secret" not in text
    times = play(tmp_path / f"out/stream-127-0-0-1-{port}.mp4")[1]
    assert len(times) == 60 and set(np.diff(times[1:-1])) == {100}


def test_a_web_cameras_jpegs_are_timed_as_they_come(server, tmp_path, monkeypatch):
    times = [0, 1, 3, 4, 8, 9]  # With fewer frames, the stream would end before FFmpeg had seen enough to open it.
    make(tmp_path / "camera", noise(len(times)), codec="mjpeg", pixels="yuvj420p", format="mpjpeg")
    monkeypatch.setattr(
        "detector.engine.video.time", SimpleNamespace(perf_counter=iter(5 + time for time in times).__next__)
    )
    assert [frame.time for frame in read(f"http://{server.host}/camera?live")] == times


@pytest.mark.skipif(not shutil.which("openssl") or sys.platform != "linux", reason="needs openssl and SSL_CERT_FILE")
def test_https_needs_a_trusted_certificate(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    make(tmp_path / "a.ts")
    command = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key -out cert -subj /CN=localhost"
    subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    with serving(tmp_path, tls) as server:
        url = f"https://{server.host.replace('127.0.0.1', 'localhost')}/a.ts"
        with pytest.raises(UserError, match="cannot be opened"):
            read(url)
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert"))
        assert len(read(url)) == 10


def test_a_playlist_that_lists_a_missing_file_is_reported(server, tmp_path):
    make(tmp_path / "a.ts", noise(400))
    put(tmp_path / "a.m3u8", playlist("a.ts\n#EXTINF:30,\ngone.ts"))
    with pytest.raises(UserError, match="cut short after 400 frames"):
        read(f"http://{server.host}/a.m3u8")


def test_sound_may_begin_part_way(tmp_path):
    parts = [make(tmp_path / "part.ts", noise(200), sound=seconds).read_bytes() for seconds in (0, 1)]
    assert len(read(put(tmp_path / "a.ts", b"".join(parts)))) == 400


def test_a_playlist_is_followed_only_from_a_url_and_only_to_urls(server, tmp_path):
    other = make(tmp_path / "other.ts")
    remote, local = playlist(f"http://{server.host}/other.ts"), playlist(other.as_uri())
    for text in (remote, local, "ffconcat version 1.0\nfile other.ts\n"):
        with pytest.raises(UserError, match="not a readable video"):
            read(put(tmp_path / "a.mp4", text))
    assert server.requests == []
    put(tmp_path / "remote.m3u8", remote)
    put(tmp_path / "local.m3u8", local)
    assert len(read(f"http://{server.host}/remote.m3u8")) == 10
    with pytest.raises(UserError, match="cannot be opened"):
        read(f"http://{server.host}/local.m3u8")
