"""Makes images with a latent diffusion pipeline of diffusers, whose weights are random."""

import torch
from diffusers import AutoencoderKL, DDIMScheduler, StableDiffusionPipeline, UNet2DConditionModel

torch.manual_seed(0)
unet = UNet2DConditionModel(32, block_out_channels=(128, 256, 512, 512), cross_attention_dim=512)
blocks = {"down_block_types": ("DownEncoderBlock2D",) * 4, "up_block_types": ("UpDecoderBlock2D",) * 4}
decoder = AutoencoderKL(**blocks, block_out_channels=(64, 128, 256, 256))
scheduler = DDIMScheduler(steps_offset=1, clip_sample=False)
pipeline = StableDiffusionPipeline(
    decoder.eval(), None, None, unet.eval(), scheduler, None, None, None, False
)
pipeline.set_progress_bar_config(disable=True)
for _ in range(3):
    wanted, unwanted = torch.randn(2, 1, 77, 512)
    made = pipeline(
        prompt_embeds=wanted, negative_prompt_embeds=unwanted, num_inference_steps=20, output_type="pt"
    )
    print(*torch.nn.functional.adaptive_avg_pool2d(made.images, 2).flatten().tolist())
