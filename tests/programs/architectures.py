"""More architectures from timm, diffusers, MONAI and kornia, each called with two batch sizes."""

import operator

import torch
from cases import Case, T, filled
from published import diffusers, kornia, monai, timm

nets, blocks = monai.networks.nets, monai.networks.blocks
ONES = (1, 1, 1, 1)


def twice(build, *shapes):
    """A shape is that of one sample. A function in its place makes the argument for a batch."""

    def make():
        fn = build()
        first, second = (
            [shape(batch) if callable(shape) else T(batch, *shape) for shape in shapes]
            for batch in (2, 5)
        )
        return Case(filled(fn) if isinstance(fn, torch.nn.Module) else fn, first, then=[second])

    return make


def vision(name, size=32, **options):
    return twice(lambda: timm.create_model(name, num_classes=3, **options), (3, size, size))


def built(name, **options):
    """From timm's class, where its factory does not let the depth be chosen."""
    cls = operator.attrgetter(name)(timm.models)
    return twice(lambda: cls(num_classes=3, **options), (3, 32, 32))


def mixer(block, **options):
    small = dict(img_size=32, num_blocks=1, embed_dim=16)
    layer = getattr(timm.models.mlp_mixer, block)
    return built("mlp_mixer.MlpMixer", block_layer=layer, **small, **options)


def steps(batch):
    return torch.arange(batch) + 3


def fixed(value):
    return lambda batch: value


def conditional_unet():
    return diffusers.UNet2DConditionModel(
        block_out_channels=(8,),
        down_block_types=("CrossAttnDownBlock2D",),
        up_block_types=("UpBlock2D",),
        mid_block_type=None,
        layers_per_block=1,
        norm_num_groups=2,
        cross_attention_dim=6,
        attention_head_dim=2,
    )


def diffusion_transformer():
    return diffusers.DiTTransformer2DModel(
        2, 4, 4, num_layers=1, norm_num_groups=2, sample_size=8, num_embeds_ada_norm=10
    )


def prior():
    return diffusers.PriorTransformer(2, 4, 1, embedding_dim=8, num_embeddings=3)


def tiny_autoencoder():
    widths = dict(encoder_block_out_channels=(8, 8), decoder_block_out_channels=(8, 8))
    return diffusers.AutoencoderTiny(num_encoder_blocks=(1, 1), num_decoder_blocks=(1, 1), **widths)


IMAGE = (3, 16, 16)
CASES = {
    "resnet": vision("resnet10t"),
    "se_resnet": vision("seresnet18", layers=ONES),
    "res2net": vision("res2net50_26w_4s", layers=ONES),
    "resnest": vision("resnest14d"),
    "selective_kernel": vision("skresnet18"),
    "vovnet": vision("ese_vovnet19b_dw"),
    "densenet": vision("densenet121", block_config=(2, 1)),
    "lcnet": vision("lcnet_035"),
    "deit": vision("deit_tiny_distilled_patch16_224", img_size=32, depth=1),
    "beit": vision("beit_base_patch16_224", img_size=32, depth=1, embed_dim=24),
    "eva": vision("eva02_tiny_patch14_224", 28, img_size=28, depth=1),
    "cait": vision("cait_xxs24_224", img_size=32, depth=1),
    "convit": vision("convit_tiny", img_size=32, depth=2, local_up_to_layer=1),
    "swin": vision("swin_tiny_patch4_window7_224", img_size=32, depths=(2,), window_size=4),
    "pit": vision("pit_ti_224", img_size=32, depth=(1, 1, 1)),
    "poolformer": built("metaformer.MetaFormer", depths=ONES, dims=(8, 8, 8, 8)),
    "pvt": vision("pvt_v2_b0", depths=ONES),
    "gmlp": mixer("SpatialGatingBlock", mlp_layer=timm.layers.GatedMlp, mlp_ratio=2),
    "resmlp": mixer("ResBlock", norm_layer=timm.models.mlp_mixer.Affine, mlp_ratio=2),
    "convmixer": built("convmixer.ConvMixer", dim=16, depth=2),
    "edgenext": vision("edgenext_xx_small", depths=ONES),
    "focalnet": built("focalnet.FocalNet", depths=(1, 1), embed_dim=16),
    "inception_next": vision("inception_next_tiny", depths=ONES),
    "conditional_unet": twice(conditional_unet, (4, 8, 8), steps, (3, 6)),
    "diffusion_transformer": twice(diffusion_transformer, (4, 8, 8), steps, steps),
    "prior": twice(prior, (8,), steps, (8,), (3, 8)),
    "tiny_autoencoder": twice(tiny_autoencoder, IMAGE),
    "vq_model": twice(lambda: diffusers.VQModel(block_out_channels=(8,), norm_num_groups=2), IMAGE),
    "adapter": twice(lambda: diffusers.T2IAdapter(3, [8, 8], 1, 2), IMAGE),
    "seg_resnet": twice(
        lambda: nets.SegResNet(2, 8, 3, 2, blocks_down=(1, 1), blocks_up=(1,)), IMAGE
    ),
    "attention_unet": twice(lambda: nets.AttentionUnet(2, 3, 2, (4, 8), (2,)), IMAGE),
    "autoencoder": twice(lambda: nets.AutoEncoder(2, 3, 3, (4, 8), (2, 2)), IMAGE),
    "regressor": twice(lambda: nets.Regressor(IMAGE, (2,), (4, 8), (2,)), IMAGE),
    "medical_vit": twice(lambda: nets.ViT(3, 16, 8, 12, 16, 1, 2, spatial_dims=2), IMAGE),
    "dyn_unet": twice(lambda: nets.DynUNet(2, 3, 2, [3] * 3, [1, 2, 2], [2, 2], [4] * 3), IMAGE),
    "aspp": twice(lambda: blocks.SimpleASPP(2, 3, 4), IMAGE),
    "dice_loss": twice(lambda: monai.losses.DiceLoss(sigmoid=True), IMAGE, IMAGE),
    "sobel": twice(kornia.filters.Sobel, IMAGE),
    "gaussian_blur": twice(lambda: kornia.filters.GaussianBlur2d((3, 3), (1.5, 1.5)), IMAGE),
    "lab": twice(kornia.color.RgbToLab, IMAGE),
    "harris": twice(lambda: kornia.feature.CornerHarris(0.04), (1, 16, 16)),
    "hardnet": twice(kornia.feature.HardNet, (1, 32, 32)),
    "rotation": twice(lambda: kornia.geometry.axis_angle_to_rotation_matrix, (3,)),
    "resize": twice(lambda: kornia.geometry.resize, IMAGE, fixed((8, 12))),
}
