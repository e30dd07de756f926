name: glm-5.2
