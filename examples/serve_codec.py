"""One streaming codec serves several asyncio clients at once, each with a stream of its own.

Run it with `python examples/serve_codec.py`. The weights are random, and queues stand for connections.
"""

import asyncio

import torch
import torch.nn.functional as F

import convops
from convops.nn import StreamConv1d, StreamConvTranspose1d

HOP = 20  # samples for each latent frame: the product of the encoder's strides

codec = torch.nn.Sequential(
    StreamConv1d(1, 16, 7, activation="elu"),
    StreamConv1d(16, 32, 8, stride=4, activation="elu"),
    StreamConv1d(32, 8, 10, stride=5),
    StreamConvTranspose1d(8, 32, 10, stride=5, activation="elu"),
    StreamConvTranspose1d(32, 16, 8, stride=4, activation="elu"),
    StreamConv1d(16, 1, 3),
).requires_grad_(False)  # `torch.no_grad()` would not reach the threads that run it


async def serve(requests: asyncio.Queue, replies: asyncio.Queue) -> None:
    """Answer one client's packets, which may have any length, until it sends None."""
    s, samples = convops.stream(codec), 0
    while (packet := await requests.get()) is not None:
        samples += packet.shape[2]
        await replies.put(await asyncio.to_thread(s, packet))  # meanwhile the loop serves the others
    await replies.put(await asyncio.to_thread(s, torch.zeros(1, 1, -samples % HOP)))  # ends the last hop


async def client(samples: int, packet_size: int) -> None:
    audio, requests, replies, heard = torch.randn(1, 1, samples), asyncio.Queue(), asyncio.Queue(), []
    server = asyncio.create_task(serve(requests, replies))
    for packet in [*audio.split(packet_size, dim=2), None]:
        await requests.put(packet)
        heard.append(await replies.get())
    await server

    torch.testing.assert_close(torch.cat(heard, 2), codec(F.pad(audio, (0, -samples % HOP))))
    print(f"{samples} samples in packets of {packet_size}: the same as the codec gives on the whole signal")


async def main() -> None:
    await asyncio.gather(client(1600, 160), client(1010, 77), client(95, 7))


if __name__ == "__main__":
    asyncio.run(main())
