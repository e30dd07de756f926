name: glm-5.2-nvfp4
