"""The digests of the stock classes that the fast versions were compared with.

They are those of mmengine 0.10.7, mmcv 2.1.0 and 2.2.0, mmdet 3.3.0, mmsegmentation 1.2.2 and
mmpretrain 1.2.0. A second one is that of OneDL's fork. For another release, tests/contract prints
the new digest: read what changed, add it here, and run tools/audit_pipelines.py.
"""

DIGESTS = {
    'mmcv.Compose': ['c72846607b148b7e'],
    'mmcv.LoadImageFromFile': ['3ae0df62479e429c'],
    'mmcv.Pad': ['37cbb33715f87319'],
    'mmcv.RandomChoice': ['6903a0d9be39dda7'],
    'mmcv.RandomChoiceResize': ['dde426b34b9707d7'],
    'mmcv.RandomFlip': ['1016e6dacb73518a'],
    'mmcv.RandomResize': ['ab0caee8eb790ce9', 'd879c49a29ddce5c'],
    'mmcv.Resize': ['24e666e842b9e6ff'],
    'mmdet.CachedMixUp': ['db3449c759aaa680'],
    'mmdet.CachedMosaic': ['ee1ff074e3961aec'],
    'mmdet.FilterAnnotations': ['e6fe6e83816a7483'],
    'mmdet.HorizontalBoxes': ['934ba1675665e128'],
    'mmdet.LoadAnnotations': ['5ceb3c93e3f652aa'],
    'mmdet.MixUp': ['d202597cc43e883b'],
    'mmdet.Mosaic': ['605bbaaaf00eba43'],
    'mmdet.MultiImageMixDataset': ['b173b0ad65939a4b'],
    'mmdet.PackDetInputs': ['d0b34fa3506b0c03'],
    'mmdet.Pad': ['d21812a13afdc28c'],
    'mmdet.RandomAffine': ['0bacaf573ab42e42'],
    'mmdet.RandomCrop': ['0bc07ac26fccef3b'],
    'mmdet.RandomFlip': ['f7e3840c0fd6a7f7'],
    'mmdet.Resize': ['4af4e142f2de2322'],
    'mmdet.YOLOXHSVRandomAug': ['51f44f6a9dd425e6'],
    'mmengine.Compose': ['f639dd4842d83935'],
    'mmpretrain.PackInputs': ['77cdb36f74e1bd9f'],
    'mmpretrain.RandomResizedCrop': ['118448b47d7cb58f', '67d88e3f7387c621'],
    'mmseg.LoadAnnotations': ['82538a851f3688f9'],
    'mmseg.PackSegInputs': ['446b239acc89b43a'],
    'mmseg.PhotoMetricDistortion': ['a554af14a3e4a347'],
    'mmseg.RandomCrop': ['c9715e16f6c0d92e', 'a0fe65c763616fe2'],
    'mmseg.RandomFlip': ['f8b73610549b46e1'],
    'mmseg.Resize': ['507b5b96db391992'],
}
